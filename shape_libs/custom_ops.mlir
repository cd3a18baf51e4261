// quant.matmul_rhs_group_quant(lhs, rhs, scale, zero_point, bit_width, group_size)
//
//   lhs                [M, K] or [B, M, K], any float type
//   rhs                [N, K], one unsigned code per weight
//   scale, zero_point  [N, ceil(K / group_size), 1]
//   result             [M, N] or [B, M, N], of lhs's type
//
// torch-mlir loads these functions through its `extra-library` option, and finds them by name. An op has them here if
// its definition in compiler/ops sets `has_shape_functions`. The others keep the result types that torch.export gave
// them. `__init__.py` generates the value-semantics declaration that every custom op needs.

func.func @"__torch_mlir_shape_fn.quant.matmul_rhs_group_quant"(
    %lhs: !torch.list<int>, %rhs: !torch.list<int>, %scale: !torch.list<int>,
    %zero_point: !torch.list<int>, %bit_width: !torch.int, %group_size: !torch.int) -> !torch.list<int> {
  %none = torch.constant.none
  %last = torch.constant.int -1
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %two = torch.constant.int 2
  %three = torch.constant.int 3

  %lhs_rank = torch.aten.len.t %lhs : !torch.list<int> -> !torch.int
  %rhs_rank = torch.aten.len.t %rhs : !torch.list<int> -> !torch.int
  %lhs_too_small = torch.aten.lt.int %lhs_rank, %two : !torch.int, !torch.int -> !torch.bool
  %lhs_too_large = torch.aten.gt.int %lhs_rank, %three : !torch.int, !torch.int -> !torch.bool
  %rhs_wrong = torch.aten.ne.int %rhs_rank, %two : !torch.int, !torch.int -> !torch.bool
  %lhs_wrong = torch.aten.__or__.bool %lhs_too_small, %lhs_too_large : !torch.bool, !torch.bool -> !torch.bool
  %ranks_wrong = torch.aten.__or__.bool %lhs_wrong, %rhs_wrong : !torch.bool, !torch.bool -> !torch.bool
  torch.prim.If %ranks_wrong -> () {
    %message = torch.constant.str "matmul_rhs_group_quant: lhs must have rank 2 or 3, and rhs rank 2"
    torch.prim.RaiseException %message, %none : !torch.str, !torch.none
    torch.prim.If.yield
  } else {
    torch.prim.If.yield
  }

  %lhs_inputs = torch.aten.__getitem__.t %lhs, %last : !torch.list<int>, !torch.int -> !torch.int
  %rhs_inputs = torch.aten.__getitem__.t %rhs, %last : !torch.list<int>, !torch.int -> !torch.int
  %inputs_differ = torch.aten.ne.int %lhs_inputs, %rhs_inputs : !torch.int, !torch.int -> !torch.bool
  torch.prim.If %inputs_differ -> () {
    %message = torch.constant.str "matmul_rhs_group_quant: lhs and rhs must have the same last dimension"
    torch.prim.RaiseException %message, %none : !torch.str, !torch.none
    torch.prim.If.yield
  } else {
    torch.prim.If.yield
  }

  %leading = torch.aten.slice.t %lhs, %zero, %last, %one
      : !torch.list<int>, !torch.int, !torch.int, !torch.int -> !torch.list<int>
  %outputs = torch.aten.__getitem__.t %rhs, %zero : !torch.list<int>, !torch.int -> !torch.int
  %trailing = torch.prim.ListConstruct %outputs : (!torch.int) -> !torch.list<int>
  %shape = torch.aten.add.t %leading, %trailing : !torch.list<int>, !torch.list<int> -> !torch.list<int>
  return %shape : !torch.list<int>
}

// A tensor is described to a dtype function as (rank, dtype).
func.func @"__torch_mlir_dtype_fn.quant.matmul_rhs_group_quant"(
    %lhs: !torch.tuple<int, int>, %rhs: !torch.tuple<int, int>, %scale: !torch.tuple<int, int>,
    %zero_point: !torch.tuple<int, int>, %bit_width: !torch.int, %group_size: !torch.int) -> !torch.int {
  %rank, %dtype = torch.prim.TupleUnpack %lhs : !torch.tuple<int, int> -> !torch.int, !torch.int
  return %dtype : !torch.int
}

module { func.func @f(%a: i32) { %b = "arith.negf"(%a) : (i32) -> i32
 return }
 func.func @g(%a: i32) { %b = "arith.negf"(%a) : (i32) -> i32
 return }
 }
module {}
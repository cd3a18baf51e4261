"""Everything that a caller can choose about a compile, as the one value that travels to the pipeline.

To add an option, give it a field: in `RecipeOptions` if it changes the weights or the graph, in `BuildRequest` if it
changes only the vmfb, and otherwise here. Set it in `qcompile.compile`, and read it where it is needed.
"""

from dataclasses import dataclass, field
from pathlib import Path

from qcompile.compiler.options.build_options import BuildRequest
from qcompile.compiler.options.recipe_options import RecipeOptions
from qcompile.compiler.sources.transformers_types import HfTokenizer


@dataclass(frozen=True, kw_only=True)
class CompileOptions:
    """The options as the caller gave them. None stands for the default."""

    recipe: RecipeOptions = field(default_factory=RecipeOptions)
    build: BuildRequest = field(default_factory=BuildRequest)
    output: Path | None = None
    """The artifact's folder. By default its name tells the model and the options."""
    store: Path | None = None
    """The folder to put it in, unless `output` is given or ./artifacts has it already."""
    force: bool = False
    dump_passes: Path | None = None

    # These apply only to a language model.
    revision: str | None = None
    tokenizer: HfTokenizer | None = None
    stop_after: str | None = None

    # This applies only to a module.
    check: bool = True
    """Whether what was built must give the module's own results on the example."""

    @property
    def ignores_cache(self) -> bool:
        """Whether the stages must run even if the artifact is up to date."""
        return self.force or self.dump_passes is not None or self.stop_after is not None

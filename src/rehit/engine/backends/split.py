"""Which layers and heads each rank holds. Ranks are numbered stage by stage."""

from dataclasses import dataclass, replace

from rehit.core.errors import ConfigError
from rehit.engine.models.config import ModelConfig
from rehit.engine.pages.layout import PageLayout


@dataclass(frozen=True)
class ModelShard:
    """One rank's layers and heads. The default is the whole model."""

    rank: int = 0
    tensor_parallel: int = 1
    pipeline_parallel: int = 1

    @property
    def num_ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def stage(self) -> int:
        return self.rank // self.tensor_parallel

    @property
    def member(self) -> int:
        """The rank's index within its pipeline stage."""
        return self.rank % self.tensor_parallel

    def of_layers(self, count: int) -> slice:
        return _share(count, self.stage, self.pipeline_parallel)

    def of_heads(self, count: int) -> slice:
        """This rank's slice of `count` heads, head channels or MLP channels."""
        return _share(count, self.member, self.tensor_parallel)

    def of_layout(self, layout: PageLayout) -> PageLayout:
        num_layers = layout.num_layers // self.pipeline_parallel
        return replace(layout, num_layers=num_layers, num_heads=layout.num_heads // self.tensor_parallel)

    def of_page(self, layout: PageLayout) -> tuple[slice, slice]:
        return self.of_layers(layout.num_layers), self.of_heads(layout.num_heads)


def check_split(config: ModelConfig, part: ModelShard) -> None:
    for name, count, what in (
        ("tensor_parallel", config.num_kv_heads, "KV heads"),
        ("pipeline_parallel", config.num_layers, "layers"),
    ):
        if count % getattr(part, name):
            choices = ", ".join(str(ways) for ways in range(1, count + 1) if count % ways == 0)
            raise ConfigError(f"{name} must divide the model's {count} {what}, so it may be: {choices}")


def _share(count: int, index: int, ways: int) -> slice:
    return slice(count * index // ways, count * (index + 1) // ways)

"""What pickles of format 1 hold in a frozen model's batch norms and activations."""

from typing import Any

from faltung.torch.overrides import Override


class Shortcut(Override, kind="torch.Shortcut"):
    def __call__(self, input: Any) -> Any:
        return self.original(input)

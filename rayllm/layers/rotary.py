"""The tables by which attention kernels rotate queries and keys."""

import torch
from torch import Tensor


def rotary_table(positions: int, device: torch.device, frequencies: tuple[float, ...], gain: float) -> Tensor:
    """[positions, 2 * frequencies] float32: cosines, then sines."""
    # The angles are rounded to float32 because that is what the models saw in training.
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), torch.tensor(frequencies, dtype=torch.float32))
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(gain).to(device)


class RotaryTables:
    """By frequencies and gain, so that layers share a table."""

    def __init__(self, positions: int, device: torch.device) -> None:
        self._positions, self._device = positions, device
        self._tables: dict[tuple[tuple[float, ...], float], Tensor] = {}

    def __call__(self, frequencies: tuple[float, ...], gain: float) -> Tensor:
        if (frequencies, gain) not in self._tables:
            self._tables[frequencies, gain] = rotary_table(self._positions, self._device, frequencies, gain)
        return self._tables[frequencies, gain]

    def write(self, rows: Tensor, coordinates: Tensor, sections: tuple[int, ...]) -> None:
        """M-RoPE: make each of these rows that of a time, a row and a column. The three take turns at frequencies."""
        for table in self._tables.values():
            pairs = torch.arange(table.shape[1], device=self._device) % (table.shape[1] // 2)
            axes = sum(axis * ((pairs % 3 == axis) & (pairs < 3 * sections[axis])) for axis in (1, 2))
            table.index_copy_(0, rows, table.gather(0, coordinates[:, axes]))

"""The wavelet scattering transform to second order (Bruna and Mallat, arXiv 1203.1513), as a feature extractor."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


def features() -> nn.Module:
    """For 28 x 28 images: 81 maps of 7 x 7, normalised per image as by Tramer and Boneh (arXiv 2011.11660)."""
    return nn.Sequential(Scattering(28, scales=2, angles=8), nn.GroupNorm(27, 81, affine=False))


class Scattering(nn.Module):
    """Of square images. Each channel gives 1 + JL + L^2 J (J - 1) / 2 maps, 2^J times as coarse."""

    wavelets: Tensor
    blur: Tensor

    def __init__(self, size: int, scales: int, angles: int) -> None:
        super().__init__()
        self.scales, self.padded = scales, (size // 2**scales + 2) * 2**scales
        self.margins = [(self.padded - size) // 2, (self.padded - size + 1) // 2] * 2
        turns = [(angles // 2 - 1 - angle) * math.pi / angles for angle in range(angles)]
        wavelets = [[_morlet(self.padded, 2**scale, turn, 4 / angles) for turn in turns] for scale in range(scales)]
        self.register_buffer("wavelets", _spectrum(torch.stack([torch.stack(each) for each in wavelets])))
        self.register_buffer("blur", _spectrum(_gabor(self.padded, 0.8 * 2 ** (scales - 1), 0, 0, 1)))

    def forward(self, images: Tensor) -> Tensor:
        spectra = torch.fft.fft2(functional.pad(images, self.margins, "reflect"))[:, :, None]
        first = [self._moduli(spectra, scale) for scale in range(self.scales)]
        maps = [self._blurred(each) for each in (spectra, *first)]
        for scale, each in enumerate(first[:-1]):
            second = (self._moduli(each[:, :, :, None], coarser) for coarser in range(scale + 1, self.scales))
            maps.append(torch.cat([self._blurred(each) for each in second], dim=3).flatten(2, 3))
        return torch.cat(maps, dim=2).flatten(1, 2)

    def _moduli(self, spectra: Tensor, scale: int) -> Tensor:
        """The spectra of the responses' sizes, with an axis of angles, sampled as coarsely as the scale allows."""
        responses = torch.view_as_real(_filtered(spectra, self.wavelets[scale], self.padded // 2**scale))
        return torch.fft.fft2(torch.hypot(*responses.unbind(-1)))

    def _blurred(self, spectra: Tensor) -> Tensor:
        return _filtered(spectra, self.blur, self.padded // 2**self.scales).real[..., 1:-1, 1:-1]


def _filtered(spectra: Tensor, filters: Tensor, size: int) -> Tensor:
    """Convolved, and sampled at `size` points a side. A coarser input meets the filters' low frequencies only."""
    given = spectra.shape[-1]
    low = [*range(given // 2), *range(given // 2 - given, 0)]
    step = given // size
    products = (spectra * filters[..., low, :][..., low]).unflatten(-1, (step, size)).unflatten(-3, (step, size))
    folded = sum(products[..., row, :, column, :] for row in range(step) for column in range(step))
    return torch.fft.ifft2(folded / step**2)


def _spectrum(filters: Tensor) -> Tensor:
    return torch.fft.fft2(filters).real.float()


def _morlet(size: int, width: float, turn: float, slant: float) -> Tensor:
    """A Gabor filter, less as much of its envelope as leaves it a mean of zero."""
    wave, envelope = (_gabor(size, 0.8 * width, turn, frequency, slant) for frequency in (0.75 * math.pi / width, 0))
    return wave - envelope * wave.sum() / envelope.sum()


def _gabor(size: int, deviation: float, turn: float, frequency: float, slant: float) -> Tensor:
    """Wrapped around a square of that size."""
    rows, columns = torch.meshgrid([torch.arange(-2 * size, 3 * size, dtype=torch.float64)] * 2, indexing="ij")
    along, across = rows * math.cos(turn) + columns * math.sin(turn), columns * math.cos(turn) - rows * math.sin(turn)
    values = torch.exp(-(along**2 + (slant * across) ** 2) / (2 * deviation**2) + 1j * frequency * along)
    return values.reshape(5, size, 5, size).sum((0, 2)) * slant / (2 * math.pi * deviation**2)

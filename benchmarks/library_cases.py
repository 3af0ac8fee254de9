"""Functions of other projects, with realistic arguments. They were chosen before any was tried."""

from collections.abc import Callable
from typing import Any, NamedTuple

import astropy.modeling.models as models
import astropy.stats
import colour
import librosa
import numpy as np
import skimage
from pvlib import (
    atmosphere,
    clearsky,
    iam,
    inverter,
    irradiance,
    pvsystem,
    shading,
    solarposition,
    temperature,
    tracking,
)


class Uniform(NamedTuple):
    """An array of random numbers in a range. With `channels`, it is an image."""

    low: float
    high: float
    channels: int = 0
    dtype: str = "float64"

    def drawn(self, count: int, seed: int) -> np.ndarray:
        side = round((count / (self.channels or 1)) ** 0.5)
        shape = {0: (count,), 1: (side, side)}.get(self.channels, (side, side, self.channels))
        return np.random.default_rng(seed).uniform(self.low, self.high, shape).astype(self.dtype)


class Case:
    def __init__(self, function: Callable[..., Any], /, *args: Any, **named: Any) -> None:
        self.function, self.args, self.named = function, args, named
        own = getattr(function, "__qualname__", type(function).__name__)
        self.name = f"{function.__module__.partition('.')[0]}.{own}"

    def arguments(self, count: int) -> tuple[list[Any], dict[str, Any]]:
        """Fresh arguments, whose arrays have about `count` elements."""
        drawn = [
            each.drawn(count, seed) if isinstance(each, Uniform) else each
            for seed, each in enumerate([*self.args, *self.named.values()])
        ]
        return drawn[: len(self.args)], dict(zip(self.named, drawn[len(self.args) :], strict=True))


ZENITH, AZIMUTH, AOI = Uniform(0, 100), Uniform(0, 360), Uniform(-100, 100)
GHI, DNI, DHI = Uniform(0, 1100), Uniform(0, 950), Uniform(1, 400)
AIR, WIND, AIRMASS = Uniform(-10, 45), Uniform(0, 15), Uniform(1, 12)
DAY, ANGLE, UNIT = Uniform(1, 366, dtype="int64"), Uniform(-3.1, 3.1), Uniform(0, 1)
RGB, GRAY, BYTES = Uniform(0, 1, 3), Uniform(0, 1, 1), Uniform(0, 256, 3, "uint8")
HERTZ, LINE, SOUND = Uniform(20, 11025), Uniform(-5, 5), Uniform(-1, 1, dtype="float32")
INVERTER = {"Paco": 250.0, "Pdco": 259.5, "Vdco": 40.2, "Pso": 1.77, "Pnt": 0.02} | {
    "C0": -2.5e-5,
    "C1": -9e-5,
    "C2": 6.7e-4,
    "C3": -0.0189,
}
MODULE = dict(zip("B0 B1 B2 B3 B4 B5".split(), [1, -2.4e-3, 3.1e-4, -1.2e-5, 2.1e-7, -1.4e-9]))  # noqa: B905

CASES = [
    Case(atmosphere.get_relative_airmass, ZENITH),
    Case(atmosphere.gueymard94_pw, AIR, Uniform(5, 100)),
    Case(atmosphere.kasten96_lt, AIRMASS, Uniform(0.2, 5), Uniform(0.01, 0.5)),
    Case(atmosphere.tdew_from_rh, AIR, Uniform(5, 100)),
    Case(atmosphere.alt2pres, Uniform(0, 4000)),
    Case(iam.ashrae, AOI),
    Case(iam.physical, AOI),
    Case(iam.martin_ruiz, AOI),
    Case(iam.schlick, AOI),
    Case(iam.sapm, AOI, MODULE),
    Case(temperature.sapm_cell, GHI, AIR, WIND, -3.47, -0.0594, 3),
    Case(temperature.faiman, GHI, AIR, WIND),
    Case(temperature.noct_sam, GHI, AIR, WIND, 45.0, 0.2),
    Case(inverter.pvwatts, Uniform(0, 300), 260.0),
    Case(inverter.sandia, Uniform(25, 50), Uniform(0, 300), INVERTER),
    Case(clearsky.ineichen, ZENITH, AIRMASS, Uniform(2, 6)),
    Case(clearsky.simplified_solis, Uniform(-10, 90), 0.1, Uniform(0.1, 5)),
    Case(clearsky.bird, Uniform(0, 89), AIRMASS, 0.15, 0.1, Uniform(0.2, 5)),
    Case(irradiance.aoi, 30.0, 180.0, ZENITH, AZIMUTH),
    Case(irradiance.haydavies, 30.0, 180.0, DHI, DNI, 1367.0, ZENITH, AZIMUTH),
    Case(irradiance.klucher, 30.0, 180.0, DHI, GHI, ZENITH, AZIMUTH),
    Case(irradiance.perez, 30.0, 180.0, DHI, DNI, 1367.0, ZENITH, AZIMUTH, AIRMASS),
    Case(irradiance.erbs, GHI, ZENITH, DAY),
    Case(irradiance.disc, GHI, ZENITH, DAY),
    Case(irradiance.get_total_irradiance, 30.0, 180.0, ZENITH, AZIMUTH, DNI, GHI, DHI),
    Case(pvsystem.calcparams_desoto, GHI, AIR, 0.0045, 2.64, 5.11, 8.2e-10, 381.7, 1.07),
    Case(pvsystem.pvwatts_dc, GHI, AIR, 250.0, -0.004),
    Case(solarposition.declination_spencer71, DAY),
    Case(solarposition.solar_azimuth_analytical, 0.7, ANGLE, Uniform(-0.4, 0.4), Uniform(0.8, 1)),
    Case(shading.masking_angle_passias, Uniform(0, 60), 0.4),
    Case(tracking.singleaxis, ZENITH, AZIMUTH),
    Case(skimage.color.rgb2gray, RGB),
    Case(skimage.color.rgb2hsv, RGB),
    Case(skimage.color.hsv2rgb, RGB),
    Case(skimage.color.rgb2xyz, RGB),
    Case(skimage.color.xyz2rgb, RGB),
    Case(skimage.color.rgb2lab, BYTES),
    Case(skimage.color.lab2rgb, Uniform(0, 100, 3)),
    Case(skimage.color.lab2lch, Uniform(-100, 100, 3)),
    Case(skimage.color.rgb2ycbcr, RGB),
    Case(skimage.color.rgb2hed, RGB),
    Case(skimage.color.rgba2rgb, Uniform(0, 1, 4)),
    Case(skimage.color.deltaE_ciede2000, Uniform(0, 100, 3), Uniform(0, 100, 3)),
    Case(skimage.exposure.adjust_gamma, GRAY, 2.2),
    Case(skimage.exposure.adjust_sigmoid, GRAY),
    Case(skimage.exposure.rescale_intensity, GRAY),
    Case(skimage.util.img_as_ubyte, RGB),
    Case(skimage.util.invert, BYTES),
    Case(skimage.metrics.peak_signal_noise_ratio, GRAY, GRAY),
    Case(skimage.filters.sobel, GRAY),
    Case(models.Gaussian2D.evaluate, LINE, LINE, 2.0, 0.1, -0.2, 1.5, 0.7, 0.3),
    Case(models.Moffat2D.evaluate, LINE, LINE, 2.0, 0.1, -0.2, 1.5, 2.5),
    Case(models.Lorentz1D.evaluate, LINE, 2.0, 0.1, 1.5),
    Case(models.Trapezoid1D.evaluate, LINE, 2.0, 0.1, 1.5, 1.0),
    Case(models.Sersic1D.evaluate, Uniform(0, 20), 1.0, 5.0, 4.0),
    Case(models.BrokenPowerLaw1D.evaluate, Uniform(0.1, 10), 1.0, 2.0, -1.0, 2.0),
    Case(models.SmoothlyBrokenPowerLaw1D.evaluate, Uniform(0.1, 10), 1.0, 2.0, -2.0, 2.0, 0.1),
    Case(astropy.stats.circmean, Uniform(0, 2)),
    Case(astropy.stats.circvar, Uniform(0, 2)),
    Case(astropy.stats.signal_to_noise_oir_ccd, 60.0, Uniform(1, 1e4), 5.0, 0.1, 8.0, 25),
    Case(astropy.stats.binom_conf_interval, Uniform(0, 50, dtype="int64"), 50),
    Case(astropy.stats.biweight_location, LINE),
    Case(colour.models.eotf_sRGB, UNIT),
    Case(colour.models.eotf_ST2084, UNIT),
    Case(colour.models.oetf_BT2100_HLG, UNIT),
    Case(colour.models.log_encoding_ACEScct, UNIT),
    Case(colour.XYZ_to_Lab, RGB),
    Case(colour.XYZ_to_Oklab, RGB),
    Case(colour.RGB_to_HSL, RGB),
    Case(colour.difference.delta_E_CIE1994, Uniform(0, 100, 3), Uniform(0, 100, 3)),
    Case(librosa.hz_to_mel, HERTZ),
    Case(librosa.mel_to_hz, Uniform(0, 60)),
    Case(librosa.hz_to_midi, HERTZ),
    Case(librosa.A_weighting, HERTZ),
    Case(librosa.power_to_db, Uniform(0, 100, 1, "float32")),
    Case(librosa.amplitude_to_db, Uniform(0, 10, 1, "float32"), ref=np.max),
    Case(librosa.mu_compress, SOUND),
    Case(librosa.util.softmask, GRAY, GRAY, power=2),
    Case(librosa.util.normalize, Uniform(-1, 1, 1, "float32")),
]

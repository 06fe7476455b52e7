from . import operators
from ._almanac import SphereMap, SphereModel, shear_noise
from ._bands.foregrounds import ForegroundComponent
from ._bands.model import MultiBandModel
from ._core.sites import realistic
from ._curved.pixels import HealpixSky
from ._curved.projected import ProjectedSky
from ._foregrounds import Foregrounds, NonGaussianSky
from ._geometry.flat_sky import FlatSky
from ._geometry.sphere import Sphere
from ._lensing import LenseFlow, SplineLensing, lens, lens_alm
from ._lensing_model.model import LensingModel
from ._observation.instrument import Instrument
from ._observation.instrument_priors import InstrumentPriors
from ._response import MapResponse
from ._sky.bins import Bins
from ._sky.components import SkyComponent
from ._sky.fields import Field, SkyFields, gaussian_sky
from ._sky.spectra import PolarisationSpectra, Spectra, fiducial_polarisation, fiducial_spectra
from .cosmology import Theory

__all__ = [
    "Bins",
    "Field",
    "FlatSky",
    "ForegroundComponent",
    "Foregrounds",
    "HealpixSky",
    "Instrument",
    "InstrumentPriors",
    "LenseFlow",
    "LensingModel",
    "MapResponse",
    "MultiBandModel",
    "NonGaussianSky",
    "PolarisationSpectra",
    "ProjectedSky",
    "SkyComponent",
    "SkyFields",
    "Spectra",
    "Sphere",
    "SphereMap",
    "SphereModel",
    "SplineLensing",
    "Theory",
    "fiducial_polarisation",
    "fiducial_spectra",
    "gaussian_sky",
    "lens",
    "lens_alm",
    "operators",
    "realistic",
    "shear_noise",
]

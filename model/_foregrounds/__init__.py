"""An approximate model of non-Gaussian extragalactic foregrounds that are correlated with the lensing."""

from skymuse.model._foregrounds.extragalactic import Foregrounds, ForegroundSky
from skymuse.model._foregrounds.simulator import STRENGTH_SITES, NonGaussianSky

__all__ = ["STRENGTH_SITES", "ForegroundSky", "Foregrounds", "NonGaussianSky"]

"""The assertion that the fits of many skies are unbiased, and scatter as their error bars predict."""

import numpy as np

# The default prior on the foreground's shape, for areas below 94 square degrees.
_SHAPE_PRIOR_STD = 16


def compute_expected_scatter(result, site):
    """Return the error bars of `site` without the shape prior's part, which skies of one shape do not sample.

    With posterior covariance C and prior precision P, estimates scatter with covariance C - C P C.
    """
    sites = np.array(result.element_sites)
    covariance_with_shape = result.covariance[np.ix_(sites == site, sites == "FG_shape")]
    return np.sqrt(result.std[site] ** 2 - np.sum(covariance_with_shape**2, axis=1) / _SHAPE_PRIOR_STD**2)


def assert_unbiased(title, results, truth, simulation_count):
    """Check each site's inverse-variance mean over bins and skies against `truth`, and its bins' scatter.

    `simulation_count` is the total number of distinct simulations behind `results`.
    """
    print(f"\n{title}\n      truth    mean  std error     scatter / expected")
    relative_variance = 1 / len(results) + 1 / simulation_count
    pulls = []
    for site, expected in truth.items():
        weights = np.mean([result.std[site] for result in results], axis=0) ** -2
        means = np.array([np.average(result.estimate[site], weights=weights) for result in results])
        error = means.std(ddof=1) * np.sqrt(relative_variance)
        residuals = [
            (result.estimate[site] - expected) / compute_expected_scatter(result, site) for result in results
        ]
        scatter = np.sqrt(np.mean(np.square(residuals)))
        print(f"{site}{expected:7.3f}{means.mean():8.3f}{error:11.4f}{scatter:21.3f}")
        pulls.append((means.mean() - expected) / error)
        effective_sample_size = weights.size / relative_variance
        assert abs(scatter - 1) < 0.05 + 3 / np.sqrt(2 * effective_sample_size)
    assert np.max(np.abs(pulls)) < 3

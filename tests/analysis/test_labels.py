"""The classifier of column names and header cards."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skymuse.analysis._io.labels import MapQuantity, classify_label

EXAMPLES = {
    "I_STOKES": (None, "I"),
    "TEMPERATURE": (None, "I"),
    "DELTA_T": (None, "I"),
    "QPOL": (None, "Q"),
    "U_POLARISATION": (None, "U"),
    "CMB_E": (None, "E"),
    "FREQ-MAP": (None, ""),
    "V_BAND": (None, ""),
    "SPLIT_B": (None, ""),
    "NOISE": (None, ""),
    "MASKED": (None, ""),
    "Y1": (None, ""),
    "IVAR": (MapQuantity.WEIGHT, ""),
    "INVERSE_VARIANCE": (MapQuantity.WEIGHT, ""),
    "N_OBS": (MapQuantity.HITS, ""),
    "HITMAP": (MapQuantity.HITS, ""),
    "QQ_COV": (MapQuantity.VARIANCE, "QQ"),
    "KAPPA_RMS": (MapQuantity.RMS, ""),
    "TMASKINP": (MapQuantity.MASK, "I"),
    "YSZ": (MapQuantity.COMPTON_Y, ""),
}
QUALIFIERS = st.lists(st.sampled_from(["150", "90GHz", "coadd", "DR6", "v2", "night"]), max_size=2)


@pytest.mark.parametrize(("text", "expected"), EXAMPLES.items())
def test_label_is_classified(text, expected):
    label = classify_label(text)
    assert (label.quantity, label.stokes) == expected


@settings(max_examples=200)
@given(
    st.sampled_from(list(EXAMPLES)),
    QUALIFIERS,
    QUALIFIERS,
    st.sampled_from("_- ."),
    st.sampled_from([str.lower, str.upper, str.title]),
)
def test_qualifiers_case_and_separators_do_not_change_class(text, prefixes, suffixes, separator, set_case):
    label = classify_label(set_case(separator.join([*prefixes, text, *suffixes])))
    assert (label.quantity, label.stokes) == EXAMPLES[text]

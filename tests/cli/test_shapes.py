import pytest

from autolayout.cli.shapes import InputSpec, parse_input
from autolayout.errors import InputError


@pytest.mark.parametrize(
    "text",
    ["8,3,224,224", "8x3x224x224", "(8, 3, 224, 224)", "[8,3,224,224]", " 8 3 224 224 ", "8 X 3 x 224 \u00d7 224",
     "(8,3,224,224,)", "torch.Size([8, 3, 224, 224])"],
)  # fmt: skip
def test_spellings_of_one_shape(text):
    assert parse_input(text) == InputSpec((8, 3, 224, 224))


@pytest.mark.parametrize(
    ("text", "spec"),
    [
        ("x=2x3", InputSpec((2, 3), "x")),
        ("x:2x3:fp16", InputSpec((2, 3), "x", "float16")),
        ("mask = (2, 3) : torch.long", InputSpec((2, 3), "mask", "int64")),
        ("2,3:BF16", InputSpec((2, 3), None, "bfloat16")),
        ("ids=int64[2,3]", InputSpec((2, 3), "ids", "int64")),
        ("step=[]:int64", InputSpec((), "step", "int64")),
    ],
)
def test_names_and_dtypes(text, spec):
    assert parse_input(text) == spec


@pytest.mark.parametrize("text", ["", "8,,3", "8,0", "8,-1", "8,3.5", "(8,3]", "N,3,224,224", "x=", "2,3:float99"])
def test_what_is_not_a_shape(text):
    with pytest.raises(InputError, match=r"not a shape|unknown dtype"):
        parse_input(text)

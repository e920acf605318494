# SHIM FILE
# ruff: noqa
from uqflax.data.outliers import HANDFUL, Outliers as Wild, most_outliers as few_of

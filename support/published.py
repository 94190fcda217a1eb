"""The papers' own figures, quoted: on official data, with the papers' recipes. None was measured here."""

# Majellaro et al. 2025, Tables 1 and 2: FG-ARI, ARI and MSE x 10^4, as mean and deviation over 3 seeds.
DISA = {
    "tetrominoes": {
        "sa": ("98.4 ± 0.5", "42.7 ± 3.2", "6.87 ± 1.99"),
        "isa": ("99.3 ± 0.3", "99.1 ± 0.5", "6.30 ± 3.33"),
        "disa": ("94.4 ± 3.6", "96.7 ± 2.0", "2.67 ± 0.97"),
    },
    "multi-dsprites": {
        "sa": ("55.8 ± 26.0", "43.4 ± 38.5", "22.90 ± 19.11"),
        "isa": ("71.0 ± 5.5", "97.2 ± 0.9", "4.57 ± 1.88"),
        "disa": ("90.5 ± 1.0", "98.9 ± 0.1", "2.20 ± 0.08"),
    },
    "clevr6": {
        "sa": ("92.1 ± 0.4", "92.8 ± 1.3", "5.90 ± 0.50"),
        "isa": ("93.9 ± 0.4", "84.1 ± 2.0", "6.03 ± 0.26"),
        "disa": ("97.0 ± 0.2", "96.3 ± 0.1", "2.10 ± 0.08"),
    },
    "clevrtex": {
        "sa": ("64.2 ± 14.6", "16.4 ± 6.9", "60.90 ± 1.92"),
        "isa": ("71.3 ± 1.8", "23.5 ± 3.6", "37.70 ± 0.78"),
        "disa": ("79.2 ± 0.2", "32.2 ± 10.0", "41.37 ± 1.24"),
    },
}

# Jung et al. 2024, Table 1: FG-ARI, mIoU and mBO.
L2C = {
    "clevrtex": {
        "slate": ("71.29", "52.04", "52.17"),
        "lsd": ("76.44", "72.32", "72.44"),
        "l2c": ("93.06", "74.82", "75.36"),
    },
    "msn": {"slate": ("70.44", "15.55", "15.64"), "lsd": ("67.72", "15.39", "15.46"), "l2c": ("89.8", "59.21", "59.4")},
    "ptr": {"slate": ("91.25", "14.1", "14.22"), "lsd": ("61.1", "10.18", "10.33"), "l2c": ("90.65", "40.89", "41.45")},
    "super-clevr": {
        "slate": ("43.73", "29.12", "29.49"),
        "lsd": ("54.79", "14.12", "14.43"),
        "l2c": ("63.08", "47.17", "48.03"),
    },
}

# By the masks that were scored, which tell the two papers apart: their columns, and their rows by dataset.
TABLES = {"decoder": (("fg_ari", "ari", "mse"), DISA), "attention": (("fg_ari", "miou", "mbo"), L2C)}

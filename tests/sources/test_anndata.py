"""AnnData in `.h5ad` files and Zarr stores, against the anndata library."""

import pickle
import shutil
from unittest import mock

import h5py
import numpy as np
import pytest
import zarr

import stoker
from stoker import DataError
from stoker.sources.anndata import csr, elements
from tests.support import corpus, decode_ratio, few_blocks, on_ranks

ad = pytest.importorskip("anndata")
pd = pytest.importorskip("pandas")
sparse = pytest.importorskip("scipy.sparse")

pytestmark = pytest.mark.filterwarnings(
    "ignore:zarr v3 autosharding", "ignore:::anndata", "ignore:::zarr", "ignore::anndata.OldFormatWarning"
)
KINDS = ["h5ad", "gzip", "lzf", "zarr 2", "zarr 3", "zip"]


def cells(count=40, genes=12, seed=0, types=("B", "T", "NK"), density=0.3):
    chance = np.random.default_rng(seed)
    x = sparse.random(count, genes, density, "csr", np.float32, chance)
    obs = {
        "id": np.arange(count) + 100_000 * seed,
        "type": pd.Categorical.from_codes(chance.integers(-1, len(types), count), types),
        "dose": pd.Categorical.from_codes(chance.integers(-1, 2, count), [0.5, 2.0]),
        "plate": pd.Categorical.from_codes(chance.integers(0, 2, count), [7 + seed, 3]),
        "kept": chance.random(count) < 0.5,
        "age": pd.array([None if at % 3 == 1 else at for at in range(count)], "Int32"),
        "note": pd.array([None if at % 4 == 1 else f"é{at}" for at in range(count)], "string"),
    }
    adata = ad.AnnData(
        x,
        pd.DataFrame(obs, [f"cell-{seed}-{at}" for at in range(count)]),
        pd.DataFrame(index=[f"gene{at}" for at in range(genes)]),
        layers={"counts": (x * 50).astype(np.int32), "scaled": x.toarray() * 2},
        obsm={"X_pca": chance.random((count, 3))},
    )
    adata.raw = adata
    return adata


def save(adata, stem, kind="h5ad"):
    with ad.settings.override(allow_write_nullable_strings=True, zarr_write_format=3 if kind == "zarr 3" else 2):
        if kind in ("h5ad", "gzip", "lzf"):
            adata.write_h5ad(path := stem.with_suffix(".h5ad"), compression=None if kind == "h5ad" else kind)
            return path
        adata.write_zarr(path := stem.with_suffix(".zarr"))
    if kind == "zip":
        shutil.make_archive(path, "zip", path)
        shutil.rmtree(path)
    return path.with_suffix(".zarr.zip") if kind == "zip" else path


def answer(adata, name):
    slot, _, key = name.partition("/")
    if slot == "obs_names":
        return adata.obs_names.to_series()
    held = getattr(adata, slot)
    for part in key.split("/") if key else ():
        held = held.X if slot == "raw" else held[part]
    return held


def assert_equal(data, *adatas, rows=slice(None)):
    nulls = {name: -1 for name in data.columns if name == "obs/age"}
    got = (data.fill_null(nulls) if nulls else data)[rows]
    for name in data.columns:
        parts = [answer(adata, name) for adata in adatas]
        if sparse.issparse(parts[0]):
            want = sparse.vstack(parts, "csr")[rows]
            assert isinstance(got[name], sparse.csr_array), name
            np.testing.assert_array_equal(got[name].toarray(), want.toarray(), name, strict=True)
        elif isinstance(got[name], list):
            want = np.concatenate([part.to_numpy(object, na_value=None) for part in parts])
            assert got[name] == want[rows].tolist(), name
        else:
            want = np.concatenate([np.asarray(part.fillna(-1) if name in nulls else part) for part in parts])
            np.testing.assert_array_equal(got[name], want[rows], name, strict=True)


@pytest.mark.parametrize("kind", KINDS)
def test_values_equal_anndatas(tmp_path, kind):
    adatas = [cells(), cells(25, seed=1, types=("mono", "T"))]
    paths = [save(adata, tmp_path / f"{at}", kind) for at, adata in enumerate(adatas)]
    data = stoker.open(tmp_path)
    assert data.columns == ["X", "layers/counts", "layers/scaled", "obs_names", *(f"obs/{n}" for n in adatas[0].obs)]
    assert_equal(data, *adatas)
    assert_equal(data, *adatas, rows=slice(0))
    assert_equal(pickle.loads(pickle.dumps(data)), *adatas, rows=[64, 3, 3, 40, 39, 0])
    assert_equal(stoker.open(paths, columns=["raw/X", "obsm/X_pca", "obs/type"]), *adatas)
    with mock.patch.object(elements, "_MOST_LOADED_BYTES", 0):
        assert_equal(stoker.open(paths), *adatas, rows=[64, 3, 3, 40, 39, 0])
    with pytest.raises(DataError, match=r"'obs/age' is null in row 1 of .*0\..*fill_null"):
        data[:]


@pytest.mark.parametrize("name", ["cellxgene.h5ad", "v0.7.8.zarr.zip"])
def test_the_corpus_equals_anndatas(name):
    path = corpus(f"anndata/{name}")
    adata = ad.read_h5ad(path) if name.endswith("h5ad") else ad.read_zarr(zarr.storage.ZipStore(path, mode="r"))
    assert_equal(data := stoker.open(path), adata)
    assert len(data.columns) == 2 + len(adata.obs.columns) + len(adata.layers)
    others = ["obsm/X_umap"] if name.endswith("h5ad") else ["obsm/array", "obsm/sparse", "obsm/df/cat"]
    assert_equal(stoker.open(path, columns=["raw/X", *others]), adata)


def write_csr(file, path, matrix, attributes, **options):
    group = file.create_group(path)
    group.attrs.update(attributes)
    for part in ("data", "indices", "indptr"):
        group.create_dataset(part, data=getattr(matrix, part), **options)


def test_the_layout_of_anndata_0_6(tmp_path):
    x = cells(4, 3, density=0.6).X
    fields = [("index", "S5"), ("type", "i1"), ("donor", "i1"), ("size", "f4"), ("rank", "i1")]
    with h5py.File(path := tmp_path / "a.h5ad", "w") as file:
        for name in ("X", "raw.X", "layers/counts"):
            write_csr(file, name, x, {"h5sparse_format": "csr", "h5sparse_shape": x.shape})
        file["obs"] = np.array([(f"c{at}".encode(), at % 2, 0, at / 2, at) for at in range(4)], fields)
        file["var"] = file["raw.var"] = np.array([(b"a",), (b"b",), (b"c",)], [("index", "S1")])
        file["obsm"] = np.array([([at, 1],) for at in range(4)], [("X_pca", "f4", 2)])
        file["uns/type_categories"], file["uns/donor_categories"] = np.array([b"B", b"T"]), "lone"
        file["uns/rank_categories"] = np.array([b"of", b"var"])
    adata = ad.read_h5ad(path)
    assert_equal(data := stoker.open([path, shutil.copy(path, tmp_path / "b.h5ad")]), adata, adata)
    assert data[:2]["obs/type"] == ["B", "T"] and data[0]["obs/donor"] == "lone"
    assert_equal(stoker.open(tmp_path, columns=["raw/X", "obsm/X_pca"]), adata, adata)


def test_the_layout_of_anndata_0_7_joins_the_newest(tmp_path):
    new = cells(5, 2, seed=1)
    x, text = cells(3, 2, density=0.7).X, h5py.string_dtype()
    with h5py.File(path := tmp_path / "a.h5ad", "w") as file:
        write_csr(file, "X", x, {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": x.shape})
        for table, names, columns in (("obs", list("abc"), ["type"]), ("var", ["gene0", "gene1"], [])):
            file[f"{table}/barcode"] = np.array(names, text)
            marks = {"encoding-type": "dataframe", "encoding-version": "0.1.0", "_index": "barcode"}
            file[table].attrs.update(marks | {"column-order": np.array(columns, text)})
        file["obs/type"], file["obs/__categories/type"] = np.int8([1, -1, 0]), np.array(["T", "x"], text)
        file["obs/type"].attrs["categories"] = file["obs/__categories/type"].ref
    data = stoker.open([path, save(new, tmp_path / "b")], columns=["X", "obs_names", "obs/type"])
    assert_equal(data, ad.read_h5ad(path), new)


def test_categories_are_encoded_by_name_whatever_each_file_numbers_them(tmp_path):
    adatas = [cells(), cells(seed=1, types=("mono", "T", "B")), cells(seed=2)]
    # anndata leaves a column of distinct strings as it is.
    adatas[2].obs["type"] = [f"rare {at}" for at in range(40)]
    for at, adata in enumerate(adatas):
        save(adata, tmp_path / f"{at}", "gzip")
    names = [name if isinstance(name, str) else "none" for adata in adatas for name in adata.obs["type"]]
    classes = sorted(set(names))
    data = stoker.open(tmp_path, columns=["obs/type", "obs/id"]).fill_null({"obs/type": "none"})
    got = next(iter(stoker.Loader(data.encode("obs/type", classes), 120, shuffle=True)))
    assert [classes[code] for code in got["obs/type"][np.argsort(got["obs/id"])]] == names


def test_dtypes_that_differ_between_files_are_widened(tmp_path):
    first, second = cells(), cells(seed=1)
    second.X, second.layers["scaled"] = second.X.astype(np.float64) / 3, second.layers["scaled"].astype(np.float64)
    second.obs["age"], second.obs["id"] = second.obs["age"].astype("Int64"), second.obs["id"] / 2
    paths = [save(first, tmp_path / "a"), save(second, tmp_path / "b")]
    assert_equal(stoker.open(paths), first, second)
    assert_equal(stoker.open(paths, columns="layers/scaled"), first, second)


@pytest.mark.parametrize("kind", ["h5ad", "zarr 2"])
def test_files_whose_genes_differ_are_refused(tmp_path, kind):
    first = save(cells(), tmp_path / "a", kind)
    renamed = cells()
    renamed.var_names = [*renamed.var_names[:-1], "other"]
    cases = {
        "they have 12 and 10, and only the first has 'gene10', 'gene11'": cells(genes=10),
        "they have 12 and 12, and only the first has 'gene11'": renamed,
        "they are in another order, as gene 0 is 'gene0' in the first and 'gene11'": cells()[:, ::-1].copy(),
    }
    for problem, adata in cases.items():
        paths = [first, save(adata, tmp_path / "b", kind)]
        for columns in (None, ["layers/scaled"]):
            with pytest.raises(DataError, match=rf"the genes of .*a\.\w+ and .*b\.\w+ differ: {problem}"):
                stoker.open(paths, columns=columns)
        assert len(stoker.open(paths, columns="obs/type")) == 80
    assert len(stoker.open(paths, columns="raw/X")) == 80
    with pytest.raises(DataError, match="differ in raw"):
        stoker.open([first, save(cells(genes=5), tmp_path / "c", kind)], columns="raw/X")


@pytest.mark.parametrize("kind", ["h5ad", "zarr 3"])
def test_csc_says_how_to_convert_it(tmp_path, kind):
    adata = cells()
    adata.layers["counts"] = adata.layers["counts"].tocsc()
    path = save(adata, tmp_path / "a", kind)
    with pytest.raises(DataError, match=r"'layers/counts' in .*a\.\w+ is a CSC.*layers\['counts'\]\.tocsr\(\)"):
        stoker.open(path)
    assert_equal(stoker.open(path, columns="X"), adata)


@pytest.mark.parametrize("index", [12, -1, 2**31 - 1])
def test_an_index_outside_the_shape_names_its_row_and_file(tmp_path, index):
    path = save(adata := cells(density=0.9), tmp_path / "a")
    with h5py.File(path, "r+") as file:
        file["X/indices"][adata.X.indptr[7]] = index
    data = stoker.open(path, columns="X")
    assert_equal(data, adata, rows=[6, 8])
    with pytest.raises(DataError, match=rf"'X' has the index {index} in row 7 of .*a\.h5ad.*\(40, 12\).*write it"):
        list(stoker.Loader(data.dense("X"), 8, shuffle=True))


def test_other_damage_is_named(tmp_path):
    def damaged(change):
        with h5py.File(path := save(cells(), tmp_path / "a"), "r+") as file:
            change(file)
        return stoker.open(path, columns=["X", "obs/type"])[:]

    cases = {
        "indptr must rise": lambda file: file["X/indptr"].__setitem__(5, 10**6),
        "not one more": lambda file: file["X"].attrs.__setitem__("shape", [39, 12]),
        "its shape is": lambda file: file["X"].attrs.__delitem__("shape"),
        "no array 'X/data'": lambda file: file.__delitem__("X/data"),
        "has the code 3 in row 2": lambda file: file["obs/type/codes"].__setitem__(2, 3),
        "stored as awkward-array": lambda file: file["X"].attrs.__setitem__("encoding-type", "awkward-array"),
    }
    for problem, change in cases.items():
        with pytest.raises(DataError, match=problem) as caught:
            damaged(change)
        assert "a.h5ad" in str(caught.value)
    with pytest.raises(ValueError, match="no column 'obs/typ'; did you mean 'obs/type'"):
        stoker.open(tmp_path, columns=["X", "obs/typ"])


def test_stored_arrays_can_still_be_named(tmp_path):
    path = save(adata := cells(), tmp_path / "a")
    np.testing.assert_array_equal(stoker.open(path, columns="X/data")[:]["X/data"], adata.X.data)
    assert stoker.open(path, columns="var/_index")[:]["var/_index"] == list(adata.var_names)


def test_no_x_no_cells_and_no_values(tmp_path):
    save(ad.AnnData(obs=cells().obs[["type"]]), tmp_path / "bare")
    assert stoker.open(tmp_path / "bare.h5ad").columns == ["obs_names", "obs/type"]
    adatas = [cells(density=0), cells()[:0].copy(), cells(seed=1)]
    paths = [save(adata, tmp_path / f"{at}", "gzip") for at, adata in enumerate(adatas)]
    assert_equal(stoker.open(paths), adatas[0], adatas[2])
    assert len(stoker.open(paths[1])) == 0


def test_open_files_and_groups_are_read_as_anndata(tmp_path):
    adata = cells()
    with h5py.File(save(adata, tmp_path / "a")) as file:
        assert_equal(stoker.from_arrays(file), adata)
        assert_equal(stoker.from_arrays(file, ["X", "obs/type"]), adata)
    assert_equal(stoker.from_arrays(zarr.open_group(save(adata, tmp_path / "a", "zarr 2"), mode="r")), adata)


def test_an_anndata_in_memory_has_the_columns_of_its_file(tmp_path):
    path = save(adata := cells(), tmp_path / "a")
    assert stoker.from_arrays(adata).columns == stoker.open(path).columns
    for given in (adata, adata[5:20]):
        assert_equal(stoker.from_arrays(given, ["X", "layers/scaled", "raw/X", "obs_names", "obs/type"]), given)
    with pytest.raises(TypeError, match=r"backed.*stoker\.open\(.*a\.h5ad"):
        stoker.from_arrays(backed := ad.read_h5ad(path, backed="r"))
    backed.file.close()


def test_a_file_in_which_no_cell_has_a_category_joins_the_others(tmp_path):
    unlabelled = cells(seed=1)
    unlabelled.obs["type"] = pd.Categorical([np.nan] * 40)
    paths = [save(cells(), tmp_path / "a"), save(unlabelled, tmp_path / "b")]
    assert_equal(stoker.open(paths, columns="obs/type"), cells(), unlabelled)


def rechunked(adata, path, chunks, compression="gzip"):
    """Save X with chunks of any length, or with None as one piece."""
    with h5py.File(save(adata, path), "r+") as file:
        attributes = dict(file["X"].attrs)
        del file["X"]
        write_csr(file, "X", adata.X, attributes)
        for part, length in zip(("data", "indices"), chunks, strict=True) if chunks else ():
            del file["X"][part]
            values = getattr(adata.X, part)
            file["X"].create_dataset(part, data=values, chunks=(length,), maxshape=(None,), compression=compression)
    return path.with_suffix(".h5ad")


@pytest.mark.parametrize("seed", range(8))
def test_any_chunks_resume_on_other_ranks_with_each_cell_once(tmp_path, seed):
    chance = np.random.default_rng(seed)
    adata = cells(int(chance.integers(100, 400)), 30, density=chance.choice([0.01, 0.2, 1]))
    chunks = chance.integers(1, 40, 2).tolist() if seed % 4 else None
    path = rechunked(adata, tmp_path / "a", chunks, "gzip" if seed % 2 else None)
    with mock.patch.object(csr, "_LEAST_BLOCK_BYTES", 64):
        data = stoker.open(path, columns=["X", "obs/id"])
    assert_equal(data, adata, rows=chance.integers(0, len(adata), 50))
    options = {"shuffle": stoker.Shuffle("8KiB", disk=0), "workers": 0}
    with few_blocks():
        first, state = on_ranks(data, 8, 2, steps=3, **options)
        rest, _ = on_ranks(data, 8, 3, state, **options)
    batches = [batch for rank in (*first, *rest) for batch in rank]
    ids = np.concatenate([batch["obs/id"] for batch in batches])
    assert sorted(ids) == list(range(len(adata)))
    np.testing.assert_array_equal(np.concatenate([batch["X"].toarray() for batch in batches]), adata.X[ids].toarray())


def test_a_shuffled_epoch_decodes_each_chunk_about_once(tmp_path):
    path = rechunked(cells(3000, 200), tmp_path / "a", (1000, 1000))
    with mock.patch.object(csr, "_LEAST_BLOCK_BYTES", 64):
        data = stoker.open(path, columns=["X", "obs/type", "obs_names"])
    with stoker.Loader(data, 100, shuffle=stoker.Shuffle("400KiB", disk=0), workers=0) as loader, few_blocks():
        assert sum(batch["X"].shape[0] for batch in loader) == 3000
        assert 1 <= decode_ratio([loader.stats()]) < 1.2


def test_a_cache_follows_the_categories(tmp_path):
    for name in ("first", "second"):
        path = save(adata := cells(types=(name,)), tmp_path / "a", "zarr 2")
        assert_equal(stoker.open(path, columns=["X", "obs/type"]).cache(tmp_path / "cache"), adata)

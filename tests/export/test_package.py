import ctypes
import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.export import Dim

import sparse_dispatch as sd
from export_models import CASES, arrays
from sparse_dispatch._export import instruction_sets
from sparse_dispatch.lowering.kernels.build import compile_with, compiler
from support import close, dense64, message_of, run_python, sparse

load = torch._inductor.aoti_load_package


@pytest.fixture(scope="module")
def packaged(tmp_path_factory):
    built = {}

    def case_and_path(name):
        if name not in built:
            case, path = CASES[name](), tmp_path_factory.mktemp("a package") / f"{name}.pt2"
            program = sd.export(case.model, case.inputs(40), dynamic_shapes=case.dynamic_shapes)
            built[name] = case, sd.package(program, path)
        return built[name]

    return case_and_path


@pytest.mark.parametrize("name", CASES)
def test_models(packaged, name):
    case, path = packaged(name)
    run = load(path)
    for size in (77, 3, 1, 400):
        inputs = case.inputs(size)
        close(run(*inputs), case.expected(*inputs))


def test_a_process_without_the_package_or_a_compiler(packaged, tmp_path):
    case, path = packaged("gat")
    inputs = case.inputs(5000)
    torch.save(inputs, tmp_path / "inputs.pt")
    script = f"""
        import sys, torch
        sys.modules["sparse_dispatch"] = None
        import torch._inductor.codecache
        result = torch._inductor.aoti_load_package({path!r})(*torch.load({str(tmp_path / "inputs.pt")!r}))
        torch.save(result, {str(tmp_path / "result.pt")!r})
    """
    run_python(script, SPARSE_DISPATCH_CACHE_DIR=tmp_path / "no kernels")
    close(torch.load(tmp_path / "result.pt"), case.expected(*inputs))


def test_the_cpp_caller(packaged, tmp_path):
    (case, path), root = packaged("gat"), Path(torch.__file__).parent
    source = Path(__file__).parents[2] / "examples" / "deploy.cpp"
    flags = [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
    flags += ["-Wl,--no-as-needed", "-ltorch", "-ltorch_cpu", "-lc10"]
    subprocess.run([*compiler(), "-std=c++20", source, *flags, "-o", tmp_path / "deploy"], check=True)
    printed = subprocess.check_output([tmp_path / "deploy", path, "100"], env={}, text=True)
    x, sources = torch.arange(1600.0).sin().view(100, 16), torch.arange(100)
    expected = case.expected(x, torch.stack([sources, sources.roll(1)]))[0]
    close(torch.tensor([float(line) for line in printed.split()]), expected)


def test_a_bad_index_raises(packaged, capfd):
    for name, bad, message in [("gat", 50, "node index 50"), ("dlrm", 100, "id 100 (at position 2)")]:
        case, path = packaged(name)
        run, inputs = load(path), case.inputs(50)
        expected, good = case.expected(*inputs), inputs[1][1, 2].item()
        inputs[1][1, 2] = bad
        assert message in message_of(RuntimeError, run, *inputs) + capfd.readouterr().err
        inputs[1][1, 2] = good
        close(run(*inputs), expected)


def test_inputs_unlike_the_example(packaged, capfd):
    case, path = packaged("gat")
    run, (x, edges) = load(path), case.inputs(50)
    close(run(x.T.contiguous().T, edges.T.contiguous().T), case.expected(x, edges))
    close(run(x, edges[:, :0]), case.expected(x, edges[:, :0]))
    for inputs, message in [
        ((x, edges.int()), "input 1 has another dtype"),
        ((x[:, :8], edges), "(50, 16), not (50, 8)"),
    ]:
        assert message in message_of(RuntimeError, run, *inputs) + capfd.readouterr().err


def test_threads_with_graphs_of_their_own(packaged):
    case, path = packaged("gat")
    run = torch._inductor.package.load_package(path, num_runners=4)
    graphs = [case.inputs(300) for _ in range(6)] * 10
    with ThreadPoolExecutor(4) as pool:
        for inputs, result in zip(graphs, pool.map(lambda inputs: run(*inputs), graphs), strict=True):
            close(result, case.expected(*inputs))


def test_sparse_inputs_and_sizes_that_the_data_decides(tmp_path):
    def model(a, b, x):
        total = (a + b.to_sparse_coo()).coalesce()
        return torch.sparse.softmax(total, 1) @ x, (b @ b.t()).sum(1).to_dense(), (x @ x.T).add(total)

    def inputs(n):
        return sparse(n, n, kind="messy_coo"), sparse(n, n, kind="csr"), torch.randn(n, 8)

    square = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    program = sd.export(model, inputs(12), dynamic_shapes=(square, square, {0: Dim.DYNAMIC}))
    torch.export.save(program, tmp_path / "program.pt2")
    run = load(sd.package(torch.export.load(tmp_path / "program.pt2"), tmp_path / "package.pt2"))
    a, b, x = inputs(31)
    actual = run(*((*arrays(m), torch.empty(0, 31, 31)) for m in (a, b)), x)
    total, b, x = (a.double() + b.double().to_sparse_coo()).coalesce(), dense64(b), x.double()
    expected = torch.sparse.softmax(total, 1).to_dense() @ x, (b @ b.T).sum(1), x @ x.T + total.to_dense()
    for pair in zip(actual, expected, strict=True):
        close(*pair)


def test_an_operator_that_needs_python_is_named(tmp_path):
    a = (torch.eye(4) * 2).to_sparse_csr()
    program = sd.export(lambda a, b: torch.linalg.solve(a, b), (a, torch.ones(4)))
    with pytest.raises(NotImplementedError, match="the operator solve cannot run without Python"):
        sd.package(program, tmp_path / "solve.pt2")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
def test_missing_instructions_are_named(tmp_path):
    """No CPU has both of these."""
    stand_in = """
        extern "C" int32_t sd_create_unchecked(void*, size_t, const char*, const char*) { return 0; }
        extern "C" const char* create() try { return AOTInductorModelContainerCreateWithDevice(0, 1, 0, 0), ""; }
        catch (const std::exception& error) { return (new std::string(error.what()))->c_str(); }
    """

    def message(name, *flags):
        source = instruction_sets.check_source(flags) + stand_in
        compile_with(compiler(), "check.cpp", source, ["-shared", "-fPIC"], tmp_path / name)
        create = ctypes.CDLL(str(tmp_path / name)).create
        create.restype = ctypes.c_char_p
        return create().decode()

    assert message("plain.so", "-msse2", "-march=native") == ""
    refusal = message("both.so", "-msse2", "-mxop", "-mavx512vl")
    assert refusal.startswith("this package needs instructions that this CPU lacks: ")
    assert ("xop" in refusal or "avx512vl" in refusal) and "sse2" not in refusal


def test_masked_dense_code(tmp_path):
    def model(q, hidden, weight, mask):
        attended = (q @ q.mT / 8).masked_fill(hidden, -torch.inf).softmax(-1) @ q
        return attended, q[0, 0].repeat(1, 16) @ (weight * mask).T

    weight, mask = torch.randn(1024, 1024), torch.rand(1024, 1024) < 0.01

    def inputs(tokens, window):
        distances = torch.arange(tokens)[:, None] - torch.arange(tokens)
        return torch.randn(1, 4, tokens, 64), distances.abs() > window, weight, mask

    shapes = {2: Dim.DYNAMIC}, {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, None, None
    program = sd.export(model, inputs(1024, 20), dynamic_shapes=shapes)
    assert all(name in program.graph_module.code for name in ("masked_attention", "masked_mm"))
    run = load(sd.package(program, tmp_path / "masked.pt2"))
    for given in (inputs(700, 9), inputs(300, 1000)):
        expected = model(*(x.double() if x.is_floating_point() else x for x in given))
        for pair in zip(run(*given), expected, strict=True):
            close(*pair)

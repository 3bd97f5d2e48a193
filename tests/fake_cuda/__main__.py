import argparse

from fake_cuda import device

device.load()

import torch  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402

import gpu_models  # noqa: E402
import sparse_dispatch as sd  # noqa: E402
from fake_cuda import inductor  # noqa: E402

MODELS = {
    "gcn": (gpu_models.GCN, gpu_models.gcn_inputs),
    "gat": (gpu_models.GAT, gpu_models.gat_inputs),
    "tables": (gpu_models.Tables, gpu_models.table_inputs),
    "pruned": (gpu_models.Pruned, gpu_models.pruned_inputs),
}


def on_fake_cuda(model, inputs):
    mode = FakeTensorMode()

    def fake(x):
        if isinstance(x, sd.SparseTensor):
            names, context = x.__tensor_flatten__()
            parts = {name: fake(getattr(x, name)) for name in names}
            return x.__tensor_unflatten__(parts, context, x.shape, x.stride())
        with mode:
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")

    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(fake(sd.wrap(parameter.detach()))))
    return model, [fake(sd.wrap(x)) for x in inputs]


parser = argparse.ArgumentParser()
parser.add_argument("model", choices=MODELS)
parser.add_argument("--code", action="store_true", help="print all of the code")
parser.add_argument("--package", action="store_true", help="list the calls of a package instead")
arguments = parser.parse_args()
inductor.pretend_to_have_a_gpu()
if arguments.package:
    kind, draw = MODELS[arguments.model]
    print(inductor.packaged_calls(*on_fake_cuda(kind(), draw("cpu"))))
for precision in () if arguments.package else ("float32", "autocast"):
    torch.manual_seed(0)
    kind, draw = MODELS[arguments.model]
    model, inputs = on_fake_cuda(kind(), draw("cpu"))
    with torch.autocast("cuda", torch.bfloat16, enabled=precision == "autocast"):
        codes = inductor.generated_code(model, inputs, mode="reduce-overhead")
    for direction, code in zip(("forward", "backward"), codes, strict=True):
        print(f"{precision} {direction}:", code if arguments.code else inductor.launches_in(code))

// Runs a package of a graph model, such as that of deploy.py, on a ring. It needs only libtorch.
//
//   LIBRARIES="-L$TORCH/lib -Wl,-rpath,$TORCH/lib,--no-as-needed -ltorch -ltorch_cpu -lc10"
//   g++ -std=c++20 examples/deploy.cpp -I$TORCH/include $LIBRARIES -o deploy
//   ./deploy gat.pt2 1000
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>

int main(int count, char** arguments) try {
  if (count != 3) throw std::invalid_argument("usage: deploy PACKAGE NODES");
  torch::inductor::AOTIModelPackageLoader model(arguments[1]);

  const int64_t nodes = std::stoll(arguments[2]);
  const at::Tensor x = at::arange(16 * nodes, at::kFloat).sin().view({nodes, 16});
  const at::Tensor sources = at::arange(nodes, at::kLong);
  const at::Tensor scores = model.run({x, at::stack({sources, sources.roll(1)})})[0];

  const at::Tensor first = scores[0].contiguous();
  for (int64_t i = 0; i < first.numel(); ++i) std::cout << first.const_data_ptr<float>()[i] << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

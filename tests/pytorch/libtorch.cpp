// Usage: libtorch OURS THEIRS. Prints what libtorch finds in OURS, and writes THEIRS.
#include <caffe2/serialize/inline_container.h>
#include <torch/serialize/input-archive.h>
#include <torch/serialize/output-archive.h>
#include <torch/types.h>

#include <iostream>

int main(int, char** argv) {
  torch::serialize::InputArchive input, child;
  input.load_from(std::string(argv[1]));
  for (const auto& key : input.keys()) {
    c10::IValue value;
    input.read(key, value);
    for (unsigned char byte : key) printf("%02x", byte);
    std::cout << " " << (value.isTensor() ? c10::str(value.toTensor().sum().item<double>()) : value.tagKind()) << "\n";
  }
  torch::Tensor inner;
  input.read("child", child);
  child.read("mean", inner, true);
  std::cout << "child " << inner.sum().item<double>() << "\n";
  std::cout << "version " << caffe2::serialize::PyTorchStreamReader(std::string(argv[1])).version() << "\n";

  torch::serialize::OutputArchive output, nested(output.compilation_unit());
  nested.write("mean", torch::ones({2}, torch::kBFloat16), true);
  output.write("weight", torch::arange(6, torch::kFloat).reshape({2, 3}).t());
  output.write("a b", torch::ones({2}, torch::kUInt16));
  output.write("step", c10::IValue(int64_t{1} << 40));
  output.write("name", c10::IValue("adam"));
  output.write("sizes", c10::IValue(std::vector<int64_t>{1, 2}));
  output.write("child", nested);
  output.save_to(std::string(argv[2]));
}

// Usage: predict MODEL.pt2 < cloud.txt
// Runs a package of `layerzoo export --aoti` on one preprocessed cloud, and prints the prediction.
// Each line of the cloud holds a point's x, y and z, and then its features.
#include <ATen/ops/from_blob.h>
#include <layerzoo/package.h>

#include <iostream>
#include <iterator>
#include <vector>

namespace {

at::Tensor read_cloud(int64_t columns) {
  std::vector<float> values(std::istream_iterator<float>(std::cin), {});
  const int64_t count = values.size();
  TORCH_CHECK(std::cin.eof() && count > 0 && count % columns == 0, "expected lines of ", columns,
              " numbers, separated by spaces");
  return at::from_blob(values.data(), {count / columns, columns}).clone();
}

void predict(const char* path) {
  const auto package = layerzoo::load_package(path);
  const auto metadata = package->get_metadata();
  const int64_t features = std::stoi(metadata.at("layerzoo.features"));
  const int64_t fewest = std::stoi(metadata.at("layerzoo.fewest_points"));
  const bool is_packed = metadata.at("layerzoo.packed") == "true";

  // A package trusts its inputs to be contiguous, and of the right shapes and types.
  at::Tensor cloud = read_cloud(3 + features);
  int64_t offsets[] = {0, cloud.size(0)};
  TORCH_CHECK(cloud.size(0) >= fewest, "the model needs ", fewest, " points or more");
  if (!is_packed) cloud = cloud.unsqueeze(0);
  std::vector<at::Tensor> inputs = {cloud.narrow(-1, 0, 3)};
  if (features > 0) inputs.push_back(cloud.narrow(-1, 3, features));
  if (is_packed) inputs.push_back(at::from_blob(offsets, {2}, at::kLong));
  for (at::Tensor& input : inputs) {
    input = input.contiguous().to(at::Device(metadata.at("AOTI_DEVICE_KEY")));
  }

  const at::Tensor prediction = package->run(inputs).at(0).cpu().contiguous();
  for (int64_t i = 0; i < prediction.numel(); ++i) {
    const bool ends_row = (i + 1) % prediction.size(-1) == 0;
    std::cout << prediction.const_data_ptr<float>()[i] << (ends_row ? '\n' : ' ');
  }
}

}  // namespace

int main(int count, char** arguments) {
  try {
    TORCH_CHECK(count == 2, "usage: predict MODEL.pt2 < cloud.txt");
    predict(arguments[1]);
  } catch (const c10::Error& error) {
    std::cerr << "error: " << error.what_without_backtrace() << '\n';
    return 2;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 2;
  }
}

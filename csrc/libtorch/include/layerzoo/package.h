// Loads what `layerzoo export --aoti` wrote. It needs LibTorch and no other part of layerzoo.
#pragma once

#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/library.h>

#include <filesystem>
#include <memory>
#include <mutex>
#include <set>
#include <sstream>
#include <string>

namespace layerzoo {

using Package = torch::inductor::AOTIModelPackageLoader;

// The package's metadata names its ops, and their libraries in the folder beside it. Both stay
// loaded until the program ends.
inline std::unique_ptr<Package> load_package(const std::filesystem::path& path) {
  static std::mutex mutex;
  static std::set<std::string> defined;
  static torch::Library ops(torch::Library::FRAGMENT, "layerzoo", std::nullopt, __FILE__, __LINE__);

  const auto metadata = Package::load_metadata_from_package(path, "model");
  TORCH_CHECK(metadata.count("layerzoo.schemas"), path, " is not from `layerzoo export --aoti`");
  const std::lock_guard lock(mutex);
  std::string word;
  for (std::istringstream schemas(metadata.at("layerzoo.schemas"));
       std::getline(schemas, word, ';');) {
    if (defined.insert(word).second) ops.def(word.c_str());
  }
  for (std::istringstream names(metadata.at("layerzoo.kernels")); std::getline(names, word, ';');) {
    const auto library = std::filesystem::absolute(path).parent_path() / word;
    TORCH_CHECK(dlopen(library.c_str(), RTLD_NOW), dlerror(),
                ". Copy the folder layerzoo-kernels along with the package.");
  }
  return std::make_unique<Package>(path);
}

}  // namespace layerzoo

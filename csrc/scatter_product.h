// out[row[k]] += weights[k] * x[col[k]], entry by entry: a product that is too small to be worth a sort.
#pragma once

#include "runtime.h"
#include "vec.h"

namespace sd {

// Config names the types Row, Col and Acc (of all values), and kCompressed: whether `col` holds offsets.
template <class Config>
struct ScatterProduct {
  using Acc = typename Config::Acc;

  // In the order in which the launcher packs them.
  const typename Config::Row* row;
  const typename Config::Col* col;
  const Acc *weights, *x;
  Acc* out;
  int64_t rows, columns, nnz, width, threads;

  SD_INLINE bool add(int64_t k, int64_t column) const {
    if (uint64_t(row[k]) >= uint64_t(rows) || uint64_t(column) >= uint64_t(columns)) return false;
    Acc* __restrict target = out + row[k] * width;
    const Acc weight = weights[k], *__restrict source = x + column * width;
    for (int64_t c = 0; c < width; ++c) target[c] += weight * source[c];
    return true;
  }

  // False if an index is bad.
  bool run() const {
    fill_with_zeros(out, rows * width, threads);
    const ScatterProduct self = *this;
    int64_t k = 0;
    if constexpr (Config::kCompressed) {
      if (col[0] != 0 || col[columns] != nnz) return false;
      for (int64_t column = 0; column < columns; ++column) {
        const int64_t end = self.col[column + 1];
        if (end < k || end > self.nnz) return false;
        for (; k < end; ++k)
          if (!self.add(k, column)) return false;
      }
    } else {
      for (; k < self.nnz; ++k)
        if (!self.add(k, self.col[k])) return false;
    }
    return true;
  }
};

}  // namespace sd

// Macenko normalisation in one kernel. Between its passes over the tile, the first thread runs the
// portable functions of stain_fit.py. Each pass looks the densities up again, because bytes need a
// quarter of the bandwidth of floats.

struct Density {
  float r, g, b;
  __device__ Density(const u8* pixel, const float* table)
      : r(table[pixel[0]]), g(table[pixel[1]]), b(table[pixel[2]]) {}
  __device__ bool is_stained() const { return fmaxf(r, fmaxf(g, b)) > MIN_DENSITY; }
  __device__ float dot(const float* axis) const { return r * axis[0] + g * axis[1] + b * axis[2]; }
};

// With two unit vectors, the non-negative lasso has a closed form.
struct Unmixer {
  float stains[6], cosine, gain;
  __device__ Unmixer(const float* vectors) {
    for (int k = 0; k < 6; k++) stains[k] = vectors[k];
    cosine = stains[0] * stains[3] + stains[1] * stains[4] + stains[2] * stains[5];
    gain = 1 / (1 - cosine * cosine);
  }
  __device__ void unmix(const Density& density, float& h, float& e) const {
    const float dot_h = density.dot(stains) - LASSO_PENALTY;
    const float dot_e = density.dot(stains + 3) - LASSO_PENALTY;
    h = (dot_h - cosine * dot_e) * gain, e = (dot_e - cosine * dot_h) * gain;
    if (h < 0 || e < 0) {
      h = dot_h > dot_e ? fmaxf(dot_h, 0) : 0;
      e = dot_h > dot_e ? 0 : fmaxf(dot_e, 0);
    }
  }
};

// Returns false if two stains cannot be fitted to the tile.
__device__ bool normalise_tile(u8* tile, int pixel_count) {
  __shared__ int counts[BINS];
  __shared__ float table[256], plane[6], stains[6], output_stains[6];
  __shared__ double moments[10];
  const bool is_first = threadIdx.x == 0;

  count_levels(tile, pixel_count, counts);
  EACH(i, 256) counts[i] += counts[256 + i] + counts[512 + i];
  __syncthreads();
  EACH(level, 256) table[level] = compute_density(level, counts);
  __syncthreads();

  float sums[10] = {};
  visit_pixels(tile, pixel_count, [&](const u8* pixel) {
    const Density density(pixel, table);
    const float v[4] = {density.r, density.g, density.b, 1};
    if (density.is_stained())
      for (int row = 0, k = 0; row < 4; row++)
        for (int column = 0; column <= row; column++) sums[k++] += v[row] * v[column];
  });
  sum_over_block<10>(sums, moments);
  if (!__syncthreads_or(is_first && fit_stain_plane(moments, plane))) return false;

  clear_counts(counts, BINS);
  const float axes[6] = {plane[0], plane[1], plane[2], plane[3], plane[4], plane[5]};
  visit_pixels(tile, pixel_count, [&](const u8* pixel) {
    const Density density(pixel, table);
    if (!density.is_stained()) return;
    const float u = density.dot(axes), v = density.dot(axes + 3);
    float angle = __fdividef(v, fabsf(u) + fabsf(v) + 1e-20f);
    if (u < 0) angle = (v < 0 ? -MAX_ANGLE : MAX_ANGLE) - angle;
    atomicAdd(&counts[clamp((int)((angle / MAX_ANGLE + 1) * (BINS / 2)), 0, BINS - 1)], 1);
  });
  accumulate_counts(counts, 1, BINS);
  if (!__syncthreads_or(is_first && fit_stain_vectors(plane, counts, BINS, stains))) return false;

  const int half = BINS / 2;  // The bins of each stain.
  const Unmixer unmixer(stains);
  clear_counts(counts, BINS);
  visit_pixels(tile, pixel_count, [&](const u8* pixel) {
    float h, e;
    unmixer.unmix(Density(pixel, table), h, e);
    atomicAdd(&counts[min((int)(h * (half / MAX_CONCENTRATION)), half - 1)], 1);
    atomicAdd(&counts[half + min((int)(e * (half / MAX_CONCENTRATION)), half - 1)], 1);
  });
  accumulate_counts(counts, 2, half);
  if (!__syncthreads_or(is_first && fit_output_stains(counts, half, output_stains))) return false;

  visit_pixels<true>(tile, pixel_count, [&](u8* pixel) {
    float h, e;
    unmixer.unmix(Density(pixel, table), h, e);
    for (int c = 0; c < 3; c++)
      pixel[c] = (int)(255 * __expf(-h * output_stains[c] - e * output_stains[3 + c]));
  });
  return true;
}

KERNEL normalise_stains(u8* tiles, u8* dropped, int pixel_count) {
  if (dropped[blockIdx.x]) return;
  const bool is_fitted = normalise_tile(get_slice(tiles, 3 * pixel_count), pixel_count);
  if (threadIdx.x == 0) dropped[blockIdx.x] = !is_fitted;
}

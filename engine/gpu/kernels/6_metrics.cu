// QC's metrics. The sums and the metrics are the portable functions of tile_metrics.py. This file
// has the subsampling, and OpenCV's median filter and grey conversion.

// A row of RGB pixels that is indexed like a row of grey levels.
struct GreyRow {
  const u8* pixels;
  __device__ int operator[](int x) const {
    const u8* pixel = pixels + 3 * x;
    return (9798 * pixel[0] + 19235 * pixel[1] + 3735 * pixel[2] + 16384) >> 15;
  }
};

// The median of 5 x 5 pixels of one channel, with a replicated border. It is found bit by bit.
__device__ int compute_median(const u8* channel, int side, int x, int y) {
  int values[25], median = 0;
#pragma unroll
  for (int k = 0; k < 25; k++)
    values[k] = channel[3 * (side * clamp(y + k / 5 - 2, 0, side - 1) + clamp(x + k % 5 - 2, 0, side - 1))];
  for (int bit = 128; bit; bit /= 2) {
    int lower_count = 0;
#pragma unroll
    for (int k = 0; k < 25; k++) lower_count += values[k] < median + bit;
    if (lower_count <= 12) median += bit;
  }
  return median;
}

// `samples` receives every `step`-th pixel, and `smooth` is scratch of the same size. `skipped`
// receives the present value of `dropped`.
KERNEL measure_tiles(const u8* tiles, const u8* dropped, int side, int step, u8* samples, u8* smooth,
                     u8* skipped, float* metrics) {
  __shared__ int counts[3 * 256];
  __shared__ double totals[SUM_COUNT];
  if (threadIdx.x == 0) skipped[blockIdx.x] = dropped[blockIdx.x];
  if (dropped[blockIdx.x]) return;
  const int width = (side + step - 1) / step, pixel_count = width * width;
  tiles = get_slice(tiles, 3 * side * side);
  samples = get_slice(samples, 3 * pixel_count), smooth = get_slice(smooth, 3 * pixel_count);
  EACH(i, pixel_count) for (int c = 0; c < 3; c++)
    samples[3 * i + c] = tiles[3 * step * (i / width * side + i % width) + c];
  clear_counts(counts, 3 * 256);
  EACH(i, pixel_count) {
    const int x = i % width, y = i / width;
    int brightness = 0;
    for (int c = 0; c < 3; c++) brightness += smooth[3 * i + c] = compute_median(samples + c, width, x, y);
    if (x % 4 == 0 && y % 4 == 0) atomicAdd(&counts[brightness], 1);
  }
  accumulate_counts(counts, 1, 3 * 256);

  const double fold_limit = compute_fold_limit(counts);
  double sums[SUM_COUNT] = {};
  EACH(i, pixel_count) {
    add_stain_sums(samples[3 * i], samples[3 * i + 1], samples[3 * i + 2], sums);
    add_artefact_sums(smooth[3 * i], smooth[3 * i + 1], smooth[3 * i + 2], fold_limit, sums);
  }
  const int chunk_px = 4, chunk_count = side / chunk_px;
  EACH(i, (side - 3 + BAND_STEP_PX) / BAND_STEP_PX * chunk_count) {
    const u8* above = tiles + 3 * side * BAND_STEP_PX * (i / chunk_count);
    const int start = i % chunk_count * chunk_px;
    add_sharpness_sums(GreyRow{above}, GreyRow{above + 3 * side}, GreyRow{above + 6 * side}, start,
                       min(start + chunk_px + 9, side), sums);
  }
  sum_over_block<SUM_COUNT>(sums, totals);
  if (threadIdx.x == 0) compute_metrics(totals, pixel_count, get_slice(metrics, METRIC_COUNT));
}

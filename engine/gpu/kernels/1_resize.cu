// Resizing, and the compaction of kept tiles.

// One of Pillow's two resize passes. `starts` and `weights` omit any cropped pixels.
KERNEL resample_axis(const u8* tiles, const u8* dropped, int height, int width, const int* starts,
                     const int* weights, int taps, int new_height, int new_width, int vertical,
                     u8* out) {
  if (dropped[blockIdx.x]) return;
  tiles = get_slice(tiles, 3 * height * width), out = get_slice(out, 3 * new_height * new_width);
  const int stride = vertical ? 3 * width : 3, length = vertical ? height : width;
  EACH_PART(y, new_height) EACH(x, new_width) {
    const int index = vertical ? y : x, start = starts[index];
    const u8* source = tiles + 3 * (vertical ? start * width + x : y * width + start);
    int sums[3] = {};
    for (int k = 0; k < min(taps, length - start); k++)
      for (int c = 0; c < 3; c++) sums[c] += weights[index * taps + k] * source[k * stride + c];
    for (int c = 0; c < 3; c++)
      out[3 * (y * new_width + x) + c] =
          clamp((sums[c] + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS, 0, 255);
  }
}

// OpenCV's bicubic, which rounds only once. Both axes use the same four taps per coordinate.
KERNEL resize_aliased(const u8* tiles, const u8* dropped, int side, const int* sources,
                      const float* weights, int new_side, u8* out) {
  if (dropped[blockIdx.x]) return;
  tiles = get_slice(tiles, 3 * side * side), out = get_slice(out, 3 * new_side * new_side);
  EACH_PART(y, new_side) EACH(i, 3 * new_side) {
    const int x = i / 3;
    float sum = 0;
    for (int dy = 0; dy < 4; dy++) {
      const u8* row = tiles + 3 * side * sources[4 * y + dy] + i % 3;
      float row_sum = 0;
      for (int dx = 0; dx < 4; dx++) row_sum += weights[4 * x + dx] * row[3 * sources[4 * x + dx]];
      sum += weights[4 * y + dy] * row_sum;
    }
    out[3 * new_side * y + i] = clamp((int)rintf(sum), 0, 255);
  }
}

// Copies the tile at each of `addresses` into one batch.
KERNEL gather_tiles(const u64* addresses, int side, u8* out) {
  const u8* __restrict__ tile = (const u8*)addresses[blockIdx.x];
  u8* __restrict__ target = get_slice(out, 3 * side * side);
  EACH_PART(y, side) EACH(i, 3 * side) target[3 * side * y + i] = tile[3 * side * y + i];
}

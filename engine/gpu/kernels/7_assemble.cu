// Assembles regions from decoded stored tiles, which may overlap or leave gaps.

enum { MAX_OVERLAPS = 64 };

// Reads pixel (x, y) of a decoded tile. An even `address` has interleaved RGB. An odd one is one
// past the start of decode_jpeg's planes, whose colours are converted here to save a pass.
__device__ void read_pixel(u64 address, const JpegFormat& format, int x, int y, u8* pixel) {
  const u8* data = (const u8*)(address & ~1ULL);
  if (address % 2) return read_planes(data, format, x, y, pixel);
  for (int c = 0; c < 3; c++) pixel[c] = data[3 * (y * format.width + x) + c];
}

// `boxes` has the left, top, right and bottom of each of `tile_count` stored tiles, and `addresses`
// its pixels, or 0 if it is damaged. Where tiles overlap, the last is on top. Each block writes a
// patch of PATCH_PX x PATCH_PX source pixels of the region at its item of `origins`, as the means
// of `reduction` x `reduction` blocks.
KERNEL assemble_regions(const u64* addresses, const int* boxes, int tile_count, int tile_width,
                        int tile_height, int luma_x, int luma_y, int is_rgb, const int* origins,
                        int reduction, int fill, int width, int height, u8* out) {
  __shared__ int overlaps[MAX_OVERLAPS], overlap_count;
  const JpegFormat format = {tile_width, tile_height, luma_x, luma_y, is_rgb};
  const int patch = PATCH_PX / reduction, columns = (width + patch - 1) / patch;
  const int patch_x = blockIdx.y % columns * patch, patch_y = blockIdx.y / columns * patch;
  const int left = get_slice(origins, 2)[0] + patch_x * reduction;
  const int top = get_slice(origins, 2)[1] + patch_y * reduction;
  clear_counts(&overlap_count, 1);
  EACH(k, tile_count) {
    const int* box = boxes + 4 * k;
    if (box[1] < top + PATCH_PX && box[3] > top && box[0] < left + PATCH_PX && box[2] > left) {
      const int slot = atomicAdd(&overlap_count, 1);
      if (slot < MAX_OVERLAPS) overlaps[slot] = k;
    }
  }
  __syncthreads();
  const bool overflowed = overlap_count > MAX_OVERLAPS;
  const int candidate_count = overflowed ? tile_count : overlap_count;
  const int log_reduction = __popc(reduction - 1), log_patch = __popc(patch - 1);
  out = get_slice(out, 3 * width * height);
  EACH(i, patch * patch) {
    const int column = i & (patch - 1), row = i >> log_patch;
    if (patch_x + column >= width || patch_y + row >= height) continue;
    int sums[3] = {};
    for (int k = 0; k < reduction * reduction; k++) {
      const int x = left + column * reduction + (k & (reduction - 1));
      const int y = top + row * reduction + (k >> log_reduction);
      int uppermost = -1;
      for (int slot = 0; slot < candidate_count; slot++) {
        const int tile = overflowed ? slot : overlaps[slot], *box = boxes + 4 * tile;
        if (x >= box[0] && y >= box[1] && x < box[2] && y < box[3] && addresses[tile])
          uppermost = max(uppermost, tile);
      }
      u8 pixel[3] = {(u8)fill, (u8)fill, (u8)fill};
      if (uppermost >= 0)
        read_pixel(addresses[uppermost], format, x - boxes[4 * uppermost], y - boxes[4 * uppermost + 1], pixel);
      for (int c = 0; c < 3; c++) sums[c] += pixel[c];
    }
    for (int c = 0; c < 3; c++)
      out[3 * ((patch_y + row) * width + patch_x + column) + c] =
          (sums[c] + reduction * reduction / 2) >> 2 * log_reduction;
  }
}

// A 4:2:0 JPEG encode and decode of a square tile, in libjpeg's integer arithmetic. Entropy coding is
// lossless, so it is omitted. `side` must be a multiple of 16.

// The left half of libjpeg's accurate DCT as a matrix, in 13-bit fixed point. Even rows are
// symmetric, and odd rows are antisymmetric.
__device__ const int DCT_BASIS[8][4] = {
    {8192, 8192, 8192, 8192},   {11363, 9633, 6437, 2260},   {10703, 4433, -4433, -10703},
    {9633, -2259, -11362, -6436}, {8192, -8192, -8192, 8192}, {6437, -11362, 2261, 9633},
    {4433, -10704, 10704, -4433}, {2260, -6436, 9633, -11363}};

// Transforms each row of an 8 x 8 block (`step` 1) or each column (`step` 8).
template <bool inverse, int step, int shift> __device__ void apply_dct(int* block) {
#pragma unroll
  for (int line = 0; line < 8; line++) {
    int* values = block + line * (8 / step);
    int sums[8] = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int first = values[i * step], last = values[(7 - i) * step];
      int halves[2] = {};  // The even and the odd frequencies' share of sample i.
#pragma unroll
      for (int frequency = 0; frequency < 8; frequency++) {
        if (inverse) halves[frequency % 2] += values[frequency * step] * DCT_BASIS[frequency][i];
        else sums[frequency] += (frequency % 2 ? first - last : first + last) * DCT_BASIS[frequency][i];
      }
      if (inverse) sums[i] = halves[0] + halves[1], sums[7 - i] = halves[0] - halves[1];
    }
    for (int to = 0; to < 8; to++) values[to * step] = (sums[to] + (1 << (shift - 1))) >> shift;
  }
}

// Y, Cb or Cr of one pixel.
__device__ int compute_component(const u8* p, int plane) {
  if (plane == 0) return (19595 * p[0] + 38470 * p[1] + 7471 * p[2] + 32768) >> 16;
  if (plane == 1) return (-11059 * p[0] - 21709 * p[1] + 32768 * p[2] + (128 << 16) + 32767) >> 16;
  return (32768 * p[0] - 27439 * p[1] - 5329 * p[2] + (128 << 16) + 32767) >> 16;
}

// Returns a sample of `plane`. Chroma is the mean of four pixels, with alternating rounding bias.
__device__ int compute_sample(const u8* tile, int side, int plane, int x, int y) {
  if (plane == 0) return compute_component(tile + 3 * (y * side + x), 0);
  int sum = 1 + x % 2;
  for (int k = 0; k < 4; k++)
    sum += compute_component(tile + 3 * ((2 * y + k / 2) * side + 2 * x + k % 2), plane);
  return sum >> 2;
}

// An MCU has luma_x x luma_y blocks of the first component, and one of each other. A decoded tile is
// three planes, each padded to whole MCUs. The chroma planes are not upsampled.
struct JpegFormat {
  int width, height, luma_x, luma_y, is_rgb;
  __device__ int get_pitch() const { return (width + 8 * luma_x - 1) & -(8 * luma_x); }
  __device__ int get_plane_size() const { return get_pitch() * ((height + 8 * luma_y - 1) & -(8 * luma_y)); }
};

// Chroma at a pixel: on each subsampled axis, 3/4 of the nearest sample plus 1/4 of the second nearest.
__device__ int upsample(const u8* plane, const JpegFormat& format, int x, int y) {
  if (format.luma_x == 1) return plane[y * format.get_pitch() + x];
  const int pitch = format.get_pitch() >> 1, near_x = x >> 1;
  const int far_x = clamp(near_x + (x & 1 ? 1 : -1), 0, (format.width - 1) >> 1);
  if (format.luma_y == 1) return (3 * plane[y * pitch + near_x] + plane[y * pitch + far_x] + 1 + (x & 1)) >> 2;
  const u8* row = plane + (y >> 1) * pitch;
  const u8* far_row = plane + clamp((y >> 1) + (y & 1 ? 1 : -1), 0, (format.height - 1) >> 1) * pitch;
  const int sum = 3 * (3 * row[near_x] + far_row[near_x]) + 3 * row[far_x] + far_row[far_x];
  return (sum + 8 - (x & 1)) >> 4;
}

__device__ void read_planes(const u8* planes, const JpegFormat& format, int x, int y, u8* pixel) {
  const int luma = planes[y * format.get_pitch() + x];
  const int cb = upsample(planes + format.get_plane_size(), format, x, y) - 128;
  const int cr = upsample(planes + 2 * format.get_plane_size(), format, x, y) - 128;
  if (format.is_rgb) {
    pixel[0] = luma, pixel[1] = cb + 128, pixel[2] = cr + 128;
    return;
  }
  pixel[0] = clamp(luma + ((91881 * cr + 32768) >> 16), 0, 255);
  pixel[1] = clamp(luma + ((-22554 * cb - 46802 * cr + 32768) >> 16), 0, 255);
  pixel[2] = clamp(luma + ((116130 * cb + 32768) >> 16), 0, 255);
}

// `steps` has the luma and the chroma quantisation tables; `planes` is scratch for Y, Cb and Cr.
KERNEL round_trip_jpeg(u8* tiles, const u8* dropped, int side, const int* steps, u8* planes) {
  if (dropped[blockIdx.x]) return;
  const int pixels = side * side;
  tiles = get_slice(tiles, 3 * pixels), planes = get_slice(planes, 3 * pixels);
  for (int plane = 0; plane < 3; plane++) {
    const int width = plane ? side / 2 : side;
    u8* samples = planes + plane * pixels;
    EACH(i, width * width / 64) {
      const int left = i % (width / 8) * 8, top = i / (width / 8) * 8;
      int block[64];
      for (int k = 0; k < 64; k++)
        block[k] = compute_sample(tiles, side, plane, left + k % 8, top + k / 8) - 128;
      apply_dct<false, 1, 11>(block);
      apply_dct<false, 8, 15>(block);
      for (int k = 0; k < 64; k++) {
        // The forward DCT gives eight times the value.
        const int step = steps[(plane ? 64 : 0) + k];
        block[k] = (block[k] + (block[k] < 0 ? -4 : 4) * step) / (8 * step) * step;
      }
      apply_dct<true, 8, 11>(block);
      apply_dct<true, 1, 18>(block);
      for (int k = 0; k < 64; k++)
        samples[(top + k / 8) * width + left + k % 8] = clamp(block[k] + 128, 0, 255);
    }
  }
  __syncthreads();
  EACH(i, pixels) read_planes(planes, {side, side, 2, 2, false}, i % side, i / side, tiles + 3 * i);
}

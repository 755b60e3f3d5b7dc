// The tissue rules: brightness, flat backgrounds, and OpenCV's three-channel Canny.

// Fills `counts`, in shared memory, with the cumulative histograms of R, G and B. It has barriers.
__device__ void count_levels(u8* tile, int pixel_count, int* counts) {
  clear_counts(counts, 3 * 256);
  visit_pixels(tile, pixel_count, [&](const u8* pixel) {
    for (int c = 0; c < 3; c++) atomicAdd(&counts[256 * c + pixel[c]], 1);
  });
  accumulate_counts(counts, 3, 256);
}

KERNEL drop_bright_tiles(u8* tiles, u8* dropped, int pixel_count, int limit) {
  __shared__ int counts[3 * 256];
  count_levels(get_slice(tiles, 3 * pixel_count), pixel_count, counts);
  if (threadIdx.x == 0) dropped[blockIdx.x] |= compute_brightness(counts) > limit;
}

KERNEL whiten_background(u8* tiles, u8* dropped, int height, int width, int red, int green,
                         int blue) {
  u8* tile = get_slice(tiles, 3 * height * width);
  EACH(row, height) whiten_line(tile + 3 * width * row, width, 3, red, green, blue);
  __syncthreads();
  EACH(column, width) whiten_line(tile + 3 * column, height, 3 * width, red, green, blue);
}

enum { FLAT, WEAK, EDGE };

// Returns 4 x the largest L1 Sobel magnitude of the channels + its direction: 0 to 3 for -, \, |, /.
__device__ int compute_gradient(const u8* tile, int x, int y, int side) {
  const int left = 3 * max(x - 1, 0), centre = 3 * x, right = 3 * min(x + 1, side - 1);
  int best = -1, best_dx = 0, best_dy = 0;
  for (int c = 0; c < 3; c++) {
    const u8* above = tile + 3 * side * max(y - 1, 0) + c;
    const u8* row = tile + 3 * side * y + c;
    const u8* below = tile + 3 * side * min(y + 1, side - 1) + c;
    const int falling = below[right] - above[left], rising = above[right] - below[left];
    const int dx = falling + rising + 2 * (row[right] - row[left]);
    const int dy = falling - rising + 2 * (below[centre] - above[centre]);
    if (abs(dx) + abs(dy) > best) best = abs(dx) + abs(dy), best_dx = dx, best_dy = dy;
  }
  const int run = abs(best_dx), rise = abs(best_dy) << 15;
  if (rise < run * TAN_22_5) return 4 * best;
  if (rise > run * (TAN_22_5 + (1 << 16))) return 4 * best + 2;
  return 4 * best + ((best_dx ^ best_dy) < 0 ? 3 : 1);
}

__device__ int get_magnitude(const u16* gradients, int x, int y, int side) {
  return x < 0 || y < 0 || x >= side || y >= side ? 0 : gradients[y * side + x] / 4;
}

__device__ int classify_pixel(const u16* gradients, int x, int y, int side) {
  const int magnitude = gradients[y * side + x] / 4, direction = gradients[y * side + x] % 4;
  const int dx = direction == 2 ? 0 : direction == 3 ? -1 : 1, dy = direction != 0;
  const int before = get_magnitude(gradients, x - dx, y - dy, side);
  const int after = get_magnitude(gradients, x + dx, y + dy, side);
  const bool peak = magnitude > before && (direction % 2 ? magnitude > after : magnitude >= after);
  return !peak || magnitude <= CANNY_LOW ? FLAT : magnitude > CANNY_HIGH ? EDGE : WEAK;
}

__device__ bool touches_edge(const volatile u8* kinds, int x, int y, int side) {
  for (int row = max(y - 1, 0); row <= min(y + 1, side - 1); row++)
    for (int column = max(x - 1, 0); column <= min(x + 1, side - 1); column++)
      if (kinds[row * side + column] == EDGE) return true;
  return false;
}

// Stops as soon as it is known whether the tile has `min_count` edge pixels. On tissue, the strong
// edges of the first few bands of rows are enough.
KERNEL drop_smooth_tiles(const u8* tiles, u8* dropped, int side, int min_count, u16* gradients,
                         u8* scratch) {
  __shared__ int edges, candidates;
  if (dropped[blockIdx.x]) return;
  const int pixels = side * side, band = 32;
  tiles = get_slice(tiles, 3 * pixels), gradients = get_slice(gradients, pixels);
  volatile u8* kinds = get_slice(scratch, pixels);
  if (threadIdx.x == 0) edges = candidates = 0;
  for (int top = 0; top < side; top += band) {
    const int bottom = min(top + band, side);
    for (int y = top ? top + 1 : 0; y < min(bottom + 1, side); y++)
      EACH(x, side) gradients[y * side + x] = compute_gradient(tiles, x, y, side);
    __syncthreads();
    int new_edges = 0, new_candidates = 0;
    for (int y = top; y < bottom; y++) EACH(x, side) {
      const int kind = classify_pixel(gradients, x, y, side);
      kinds[y * side + x] = kind, new_edges += kind == EDGE, new_candidates += kind != FLAT;
    }
    atomicAdd(&edges, new_edges), atomicAdd(&candidates, new_candidates);
    __syncthreads();
    if (edges >= min_count) return;
  }
  // Hysteresis. A pixel only changes from WEAK to EDGE, so data races within an iteration are benign.
  for (int previous = 0; edges > previous && edges < min_count && candidates >= min_count;) {
    previous = edges;
    int new_edges = 0;
    __syncthreads();
    EACH(i, pixels)
      if (kinds[i] == WEAK && touches_edge(kinds, i % side, i / side, side))
        kinds[i] = EDGE, new_edges++;
    if (new_edges) atomicAdd(&edges, new_edges);
    __syncthreads();
  }
  if (threadIdx.x == 0) dropped[blockIdx.x] = edges < min_count;
}

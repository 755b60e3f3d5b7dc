// A baseline JPEG decoder that gives libjpeg's pixels, with one block of DECODE_THREADS threads for
// each scan: a stored tile, or one of the restart intervals that are stacked into an NDPI tile.
// jpeg.py parses the header, which the scans of a batch share.
//
// Each thread takes one chunk of the entropy-coded scan. The offset of its first 8 x 8 block
// depends on the previous chunk, so it decodes speculatively, and again whenever the previous thread's
// result changes. Huffman codes resynchronise after a wrong start, so this converges in a few rounds.
// A scan with restart markers needs no speculation: a thread decodes the intervals that start in its chunk.

#define DECODE_KERNEL extern "C" __global__ void __launch_bounds__(DECODE_THREADS, 4)

enum { FAST_BITS = 10, MAX_MCU_BLOCKS = 6, MAX_COEFFICIENT = 2047 };

// Reads a scan from byte `start`, skipping the zero that is stuffed after each 0xFF.
struct BitReader {
  const u8* scan;
  int scan_length, offset, limit, bit_count = 0, bits_past_limit = 0;
  u64 bits = 0;
  bool corrupt = false;

  __device__ BitReader(const u8* scan, int scan_length, int start, int limit, int skipped_bits)
      : scan(scan), scan_length(scan_length), offset(start + (start && scan[start - 1] == 0xFF)), limit(limit) {
    for (skip_bits(0); skipped_bits > 0; skipped_bits -= 32) skip_bits(min(skipped_bits, 32));
  }
  __device__ unsigned peek_bits() const { return bits >> (bit_count - 32); }
  __device__ void skip_bits(int count) {
    for (bit_count -= count; bit_count < 32; bit_count += 8) {
      const int value = offset < scan_length ? scan[offset] : 0;
      bits = bits << 8 | value;
      bits_past_limit += offset++ < limit ? 0 : 8;
      if (value == 0xFF) corrupt |= scan[offset++] != 0;
    }
  }
  // How many bits past byte `limit` have been consumed. Negative before it.
  __device__ int get_overrun() const { return bits_past_limit - bit_count; }
  // Whether only the padding of the last byte remains.
  __device__ bool is_at_limit() const { return get_overrun() > -8 && get_overrun() <= 0; }
};

// Decodes one block, calling store(zigzag index, value) for its DC difference and each AC value.
// `codes` has the DC and the AC table: by the next 16 bits, 256 x code length + symbol, or 0 for an
// invalid code. `fast_codes` has the same by the next FAST_BITS bits.
template <typename Store>
__device__ void decode_block(BitReader& reader, const u16* codes, const u16* fast_codes, Store store) {
  for (int index = 0; index < 64; index++) {
    const unsigned bits = reader.peek_bits();
    const int table = index > 0;
    int code = fast_codes[(table << FAST_BITS) + (bits >> (32 - FAST_BITS))];
    if (code >> 8 > FAST_BITS) code = codes[(table << 16) + (bits >> 16)];
    const int length = code >> 8, run = code >> 4 & 15, size = code & 15;
    reader.skip_bits(max(length + size, 1));
    index += run;
    reader.corrupt |= !length || index > 63;
    if (!length || index > 63 || (table && !size && run < 15)) return;
    const int value = bits << length >> 1 >> (31 - size);
    store(index, 2 * value >> size ? value : value + 1 - (1 << size));
  }
}

// The sum of the earlier threads' items of `values`.
__device__ int sum_preceding(const int* values) {
  int sum = 0;
  for (int thread = 0; thread < (int)threadIdx.x; thread++) sum += values[thread];
  return sum;
}

// Dequantises and inverts one block into 8 rows of `samples`. False if a coefficient is too large
// for 8-bit samples, where libjpeg's 16-bit arithmetic may overflow.
__device__ bool reconstruct_block(const short* coefficients, const int* steps, u8* samples, int pitch) {
  const u8 zigzag[64] = {ZIGZAG_INDICES};
  int block[64], largest = 0;
#pragma unroll
  for (int k = 0; k < 64; k++) {
    block[k] = coefficients[zigzag[k] * DECODE_THREADS] * steps[zigzag[k]];
    largest = max(largest, abs(block[k]));
  }
  if (largest > MAX_COEFFICIENT) return false;
  apply_dct<true, 8, 11>(block);
  apply_dct<true, 1, 18>(block);
#pragma unroll
  for (int y = 0; y < 8; y++) {
    u64 row = 0;
#pragma unroll
    for (int x = 0; x < 8; x++) row |= (u64)clamp(block[8 * y + x] + 128, 0, 255) << 8 * x;
    *(u64*)(samples + y * pitch) = row;
  }
  return true;
}

struct JpegTables {
  const u16 *codes, *fast_codes;
  const int* steps;
};

// Decodes blocks [first, last) of a scan into the tile's `planes`, where the scan starts at MCU
// `first_mcu`. Returns false if the data is malformed.
__device__ bool reconstruct_blocks(BitReader& reader, int first, int last, int* predictors, int first_mcu,
                                   const JpegFormat& format, const JpegTables& tables, u8* planes) {
  __shared__ short coefficients[64][DECODE_THREADS];
  const int luma_blocks = format.luma_x * format.luma_y, thread = threadIdx.x;
  const int mcu_columns = format.get_pitch() / 8 / format.luma_x;
  bool is_valid = true;
  for (int block = first; block < last; block++) {
    const int mcu = first_mcu + block / (luma_blocks + 2), slot = block % (luma_blocks + 2);
    const int c = max(slot - luma_blocks + 1, 0), pitch = c ? 8 * mcu_columns : format.get_pitch();
    for (int k = 0; k < 64; k++) coefficients[k][thread] = 0;
    decode_block(reader, tables.codes + (2 * c << 16), tables.fast_codes + (2 * c << FAST_BITS),
                 [&](int index, int value) { coefficients[index][thread] = value; });
    coefficients[0][thread] = predictors[c] += coefficients[0][thread];
    int x = mcu % mcu_columns, y = mcu / mcu_columns;
    if (!c) x = x * format.luma_x + slot % format.luma_x, y = y * format.luma_y + slot / format.luma_x;
    u8* samples = planes + c * format.get_plane_size() + 8 * (y * pitch + x);
    is_valid &= reconstruct_block(&coefficients[0][thread], tables.steps + 64 * c, samples, pitch);
  }
  return is_valid && !reader.corrupt;
}

// `spans` has the offset and length in `data` of each scan, with its header, and a tile is a stack
// of `stack_size` scans. The blocks' Huffman tables repeat every `table_period` blocks, and
// `restart_interval` is in MCUs, or 0. `rejected` is set for a scan with another header, or a
// malformed one.
DECODE_KERNEL decode_jpeg(const u8* data, const int* spans, const u8* header, int header_length,
                          const u16* codes, const int* steps, int table_period, int restart_interval,
                          int stack_size, int width, int height, int luma_x, int luma_y, int is_rgb,
                          u8* planes, u8* rejected) {
  __shared__ u16 fast_codes[6 << FAST_BITS];
  __shared__ int end_states[DECODE_THREADS], counts[DECODE_THREADS];
  __shared__ int dc_by_slot[MAX_MCU_BLOCKS][DECODE_THREADS], dc_by_component[3][DECODE_THREADS];
  const JpegFormat format = {width, height, luma_x, luma_y, is_rgb};
  const JpegTables tables = {codes, fast_codes, steps};
  const int thread = threadIdx.x, luma_blocks = luma_x * luma_y, mcu_blocks = luma_blocks + 2;
  const int mcu_count = format.get_plane_size() / 64 / luma_blocks / stack_size;
  const int total_blocks = mcu_count * mcu_blocks, first_mcu = blockIdx.x % stack_size * mcu_count;
  const auto get_component = [&](int slot) { return max(slot - luma_blocks + 1, 0); };
  const u8 *tile = data + get_slice(spans, 2)[0], *scan = tile + header_length;
  planes += (u64)(blockIdx.x / stack_size) * 3 * format.get_plane_size();

  // A container may pad a tile after its end marker. A stacked scan ends in any marker.
  int scan_length = get_slice(spans, 2)[1] - header_length - 2;
  for (int padding = 0; stack_size == 1 && padding < 8 && scan_length > 0 && scan[scan_length + 1] != 0xD9; padding++)
    scan_length--;
  bool corrupt = scan_length <= 0 || scan[scan_length] != 0xFF || (stack_size == 1 && scan[scan_length + 1] != 0xD9);
  if (!corrupt) EACH(i, header_length) corrupt |= tile[i] != header[i];
  EACH(i, 6 << FAST_BITS) fast_codes[i] = codes[i << (16 - FAST_BITS)];
  if (thread == 0) rejected[blockIdx.x] = 1;
  if (__syncthreads_or(corrupt)) return;

  const int chunk_length = (scan_length + DECODE_THREADS - 1) / DECODE_THREADS;
  const int start = min(thread * chunk_length, scan_length), end = min(start + chunk_length, scan_length);
  bool complete = false;
  if (restart_interval && restart_interval < mcu_count) {
    const auto is_marker = [&](int offset) { return scan[offset] == 0xFF && scan[offset + 1]; };
    const auto starts_interval = [&](int offset) { return !offset || (offset > 1 && is_marker(offset - 2)); };
    counts[thread] = 0;
    for (int offset = start; offset < end; offset++) counts[thread] += starts_interval(offset);
    __syncthreads();
    for (int offset = start, interval = sum_preceding(counts); offset < end; offset++) {
      if (!starts_interval(offset)) continue;
      int length = 0, predictors[3] = {};
      while (offset + length < scan_length && !is_marker(offset + length)) length++;
      BitReader reader(scan + offset, length, 0, length, 0);
      const int first = min(interval * restart_interval, mcu_count) * mcu_blocks;
      const int last = min(first + restart_interval * mcu_blocks, total_blocks);
      corrupt |= !reconstruct_blocks(reader, first, last, predictors, first_mcu, format, tables, planes);
      corrupt |= !reader.is_at_limit() || (offset && scan[offset - 1] != 0xD0 + (interval - 1) % 8);
      corrupt |= (last == total_blocks) != (offset + length == scan_length);
      complete |= last == total_blocks, interval++;
    }
  } else {
    // A state is MAX_MCU_BLOCKS x the bit offset of a chunk's first block + its phase in table_period.
    int state = 0;
    for (bool stale = true; __syncthreads_or(stale);) {
      if (stale) {
        BitReader reader(scan, scan_length, start, end, state / MAX_MCU_BLOCKS);
        int count = 0, slot = 0, phase = state % MAX_MCU_BLOCKS;
        for (int k = 0; k < mcu_blocks; k++) dc_by_slot[k][thread] = 0;
        for (; reader.get_overrun() < 0; count++) {
          const int table = 2 * get_component(phase);
          decode_block(reader, codes + (table << 16), fast_codes + (table << FAST_BITS),
                       [&](int index, int value) { if (!index) dc_by_slot[slot][thread] += value; });
          if (++slot == mcu_blocks) slot = 0;
          if (++phase == table_period) phase = 0;
        }
        end_states[thread] = reader.get_overrun() * MAX_MCU_BLOCKS + phase, counts[thread] = count;
      }
      __syncthreads();
      stale = thread && start < scan_length && end_states[thread - 1] != state;
      if (stale) state = end_states[thread - 1];
    }

    // DC values are coded as differences, so a chunk's predictors are sums over the earlier chunks.
    const int first = sum_preceding(counts), last = min(first + counts[thread], total_blocks);
    for (int c = 0; c < 3; c++) dc_by_component[c][thread] = 0;
    for (int k = 0; k < mcu_blocks; k++)
      dc_by_component[get_component((first + k) % mcu_blocks)][thread] += dc_by_slot[k][thread];
    __syncthreads();
    int predictors[3];
    for (int c = 0; c < 3; c++) predictors[c] = sum_preceding(dc_by_component[c]);
    BitReader reader(scan, scan_length, start, scan_length, state / MAX_MCU_BLOCKS);
    corrupt = !reconstruct_blocks(reader, first, last, predictors, first_mcu, format, tables, planes);
    complete = first < last && last == total_blocks && reader.is_at_limit();
  }
  if (!__syncthreads_or(corrupt) && __syncthreads_or(complete) && thread == 0) rejected[blockIdx.x] = 0;
}

// What the driver, the executor and a compiled program know of each other. It includes nothing, for speed.
#pragma once

struct uint3 {
    unsigned x, y, z;
};

struct Entry {  // One for each kernel, written by translate.py.
    void (*run)(const void* arguments);
    int argument_bytes;
    const int* pointer_offsets;  // Ends in -1.
    int launch_bound, registers, shared_bytes;
};

enum Shuffle { SHUFFLE_INDEX, SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_XOR };

extern "C" {  // Called by kernels.
__attribute__((const)) uint3 standin_thread(), standin_block(), standin_block_size(), standin_grid_size();
void* standin_shared(int id, const char* name, unsigned long bytes, unsigned long alignment);
__attribute__((const)) char* standin_shared_window();  // What 32-bit shared addresses count from.
__attribute__((const)) unsigned char* standin_dynamic_shared();
void standin_barrier(int line);
unsigned standin_shuffle(unsigned mask, unsigned value, Shuffle kind, int operand, int width);
unsigned standin_ballot(unsigned mask, bool vote);
float standin_half_to_float(unsigned short half);
unsigned short standin_float_to_half(float value);
void standin_mma(bool bfloat, float* sums, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
                 unsigned b1);
void standin_mma_s8(int* sums, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1);
void standin_mma_tf32(float* sums, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1);
void standin_copy_async(char* to, char* from, int bytes, int given);
void standin_commit_copies();
void standin_wait_for_copies(int pending_groups);
void standin_ldmatrix(bool transposed, unsigned* words);
}

struct Range {
    char *start, *end;
};

struct Launch {
    const char* name;
    const Entry* entry;
    const void* arguments;
    uint3 grid, block;
    const Range* buffers;  // Those that its arguments point into. It may touch no others.
    unsigned long buffer_count;
    unsigned dynamic_shared_bytes;
};

int execute(const Launch& launch);  // Returns a CUresult. One at a time.

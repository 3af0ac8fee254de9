/* Device memory that only queued work can touch, on the right device, while it is allocated.
 * Blocks are unreadable until such work faults on them. Each ends at a guard page. */
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>

#include <map>
#include <vector>

#include "emulation.h"

constexpr size_t PAGE = 4096, CAPACITY = (size_t)1 << 30, ARENA = (size_t)1 << 38;

struct block {
    int device;
    size_t bytes, mapped;
    bool is_pooled, alive, poisoned;
};
static std::map<char *, block> blocks; /* by first page */
static size_t used[DEVICES], kept[DEVICES];

static std::pair<char *const, block> *find(const void *address) {
    auto after = blocks.upper_bound((char *)address);
    if (after == blocks.begin()) return nullptr;
    return address < (--after)->first + after->second.mapped ? &*after : nullptr;
}

/* Addresses are not reused, so a use after a free always faults. */
void *reserve(int device, size_t bytes, bool is_pooled) {
    static char *next = (char *)mmap(nullptr, ARENA, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    const size_t reused = is_pooled ? std::min(bytes, kept[device]) : 0;
    if (bytes - reused > CAPACITY - used[device] - kept[device]) return nullptr;
    kept[device] -= reused;
    const size_t aligned = (bytes + 15) / 16 * 16, mapped = (aligned + PAGE - 1) / PAGE * PAGE;
    used[device] += bytes;
    blocks[next += PAGE] = {device, bytes, mapped, is_pooled, false, false};
    return (next += mapped) - aligned;
}

int owner_of(const void *address) { return find(address) ? find(address)->second.device : -1; }
void begin_life(void *address) { find(address)->second.alive = true; }
void trim(int device) { kept[device] = 0; }
void measure(int device, size_t *available, size_t *total) { *available = (*total = CAPACITY) - used[device] - kept[device]; }

void end_life(void *address) {
    const auto [start, gone] = *find(address);
    madvise(start, gone.mapped, MADV_DONTNEED);
    used[gone.device] -= gone.bytes;
    if (gone.is_pooled) kept[gone.device] += gone.bytes;
    blocks.erase(start);
}

static sigjmp_buf abandon;
static unsigned allowed;
static std::pair<char *, size_t> opened[256];
static int open_count;

static void on_fault(int signal, siginfo_t *info, void *) {
    if (signal != SIGSEGV) siglongjmp(abandon, CUDA_ERROR_MISALIGNED_ADDRESS); /* the alignment check's trap */
    auto *found = find(info->si_addr);
    if (!found || !found->second.alive || !(allowed >> found->second.device & 1)) siglongjmp(abandon, CUDA_ERROR_ILLEGAL_ADDRESS);
    auto &[start, own] = *found;
    mprotect(start, own.mapped, PROT_READ | PROT_WRITE);
    opened[open_count++] = {start, own.mapped};
    if (!own.poisoned) memset(start, 0xff, own.mapped); /* NaN in every float type */
    own.poisoned = true;
}

CUresult guarded(unsigned devices, const std::function<CUresult()> &work) {
    const int signals[] = {SIGSEGV, SIGILL, SIGTRAP};
    struct sigaction ours = {}, before[3];
    ours.sa_sigaction = on_fault, ours.sa_flags = SA_SIGINFO;
    for (int k = 0; k < 3; k++) sigaction(signals[k], &ours, &before[k]);
    allowed = devices;
    CUresult status = (CUresult)sigsetjmp(abandon, 1);
    if (!status) status = work();
    for (; open_count; open_count--) mprotect(opened[open_count - 1].first, opened[open_count - 1].second, PROT_NONE);
    for (int k = 0; k < 3; k++) sigaction(signals[k], &before[k], nullptr);
    return status;
}

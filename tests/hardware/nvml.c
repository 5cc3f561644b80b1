/* A stand-in for libnvidia-ml.so.1, with the same calls and structures, and no logic of its own.
 *
 * Each line of the scenario file is `question <tab> status <tab> answer`, as in `Name 3 <tab> 0 <tab> Tesla T4`.
 * A question that has no line is an invalid argument. Two made-up statuses hang or crash the caller.
 */
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { CRASH = -2, HANG = -1, SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, INSUFFICIENT_SIZE = 7 };
enum { MAX_LINES = 8192, MAX_GPUS = 64, UNSIGNED_INT = 1 };

typedef struct Gpu { unsigned index; } *Device;
typedef struct { char legacy_bus_id[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } PciInfo;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct {
    uint32_t id, scope;
    int64_t timestamp, latency;
    unsigned type, status;
    union { unsigned ui; unsigned long long ull; } value;
} Field;

static struct Line { char question[64]; int status; char answer[128]; } lines[MAX_LINES];
static int line_count;
static struct Gpu devices[MAX_GPUS];
static const char *answer;

static int ask(const char *format, ...) {
    char question[64];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(question, sizeof question, format, arguments);
    va_end(arguments);
    for (int i = 0; i < line_count; i++) {
        if (strcmp(lines[i].question, question)) continue;
        while (lines[i].status == HANG) pause();
        if (lines[i].status == CRASH) {
            setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
            raise(SIGSEGV);
        }
        answer = lines[i].answer;
        return lines[i].status;
    }
    return line_count ? INVALID_ARGUMENT : UNINITIALIZED;
}

static int as_number(int status, unsigned *number) {
    if (status == SUCCESS) *number = strtoul(answer, NULL, 10);
    return status;
}

static int as_text(int status, char *text, unsigned size) {
    if (status != SUCCESS) return status;
    return snprintf(text, size, "%s", answer) < (int)size ? SUCCESS : INSUFFICIENT_SIZE;
}

static int as_pci(int status, PciInfo *pci) {
    if (status == SUCCESS) sscanf(answer, "%x:%x:%x", &pci->domain, &pci->bus, &pci->device);
    return as_text(status, pci->bus_id, sizeof pci->bus_id);
}

static int as_device(int status, Device *device) {
    if (status == SUCCESS) {
        *device = &devices[atoi(answer)];
        (*device)->index = atoi(answer);
    }
    return status;
}

int nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    char text[256];
    FILE *file = fopen(getenv("STAND_IN_NVML_SCENARIO"), "r");
    if (!file) abort();
    for (line_count = 0; fgets(text, sizeof text, file); line_count++) {
        if (line_count == MAX_LINES) abort();
        struct Line *line = memset(&lines[line_count], 0, sizeof *lines);
        if (sscanf(text, "%63[^\t]\t%d\t%127[^\n]", line->question, &line->status, line->answer) < 2) abort();
    }
    fclose(file);
    return ask("Init");
}

int nvmlShutdown(void) {
    int status = ask("Shutdown");
    line_count = 0;
    return status;
}

int nvmlSystemGetDriverVersion(char *text, unsigned size) { return as_text(ask("DriverVersion"), text, size); }
int nvmlDeviceGetCount_v2(unsigned *count) { return as_number(ask("Count"), count); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *gpu) { return as_device(ask("Handle %u", index), gpu); }
int nvmlDeviceGetPciInfo_v3(Device gpu, PciInfo *pci) { return as_pci(ask("PciInfo %u", gpu->index), pci); }

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, Device *gpu) {
    unsigned domain, bus, device, function;
    if (sscanf(bus_id, "%x:%x:%x.%x", &domain, &bus, &device, &function) != 4) return INVALID_ARGUMENT;
    return as_device(ask("HandleByPciBusId %04x:%02x:%02x.%x", domain, bus, device, function), gpu);
}

#define TEXT(call) \
    int nvmlDeviceGet##call(Device gpu, char *text, unsigned size) { \
        return as_text(ask(#call " %u", gpu->index), text, size); \
    }
TEXT(Name)
TEXT(UUID)
TEXT(Serial)

#define NUMBER(call) \
    int nvmlDeviceGet##call(Device gpu, unsigned *number) { return as_number(ask(#call " %u", gpu->index), number); }
NUMBER(MaxPcieLinkGeneration)
NUMBER(MaxPcieLinkWidth)
NUMBER(CurrPcieLinkGeneration)
NUMBER(CurrPcieLinkWidth)

#define NUMBER_OF_LINK(call) \
    int nvmlDeviceGet##call(Device gpu, unsigned link, unsigned *number) { \
        return as_number(ask(#call " %u %u", gpu->index, link), number); \
    }
NUMBER_OF_LINK(NvLinkState)
NUMBER_OF_LINK(NvLinkRemoteDeviceType)

int nvmlDeviceGetNvLinkRemotePciInfo_v2(Device gpu, unsigned link, PciInfo *pci) {
    return as_pci(ask("NvLinkRemotePciInfo %u %u", gpu->index, link), pci);
}

int nvmlDeviceGetMemoryInfo(Device gpu, Memory *memory) {
    int status = ask("MemoryInfo %u", gpu->index);
    if (status == SUCCESS) *memory = (Memory){.total = strtoull(answer, NULL, 10)};
    return status;
}

int nvmlDeviceGetMigMode(Device gpu, unsigned *current, unsigned *pending) {
    int status = ask("MigMode %u", gpu->index);
    if (status == SUCCESS) sscanf(answer, "%u %u", current, pending);
    return status;
}

/* The call succeeds even where a field does not, and leaves rubbish in the bytes that the value does not use. */
int nvmlDeviceGetFieldValues(Device gpu, int count, Field *fields) {
    int status = ask("FieldValues %u", gpu->index);
    for (Field *field = fields; status == SUCCESS && field < fields + count; field++) {
        field->type = UNSIGNED_INT;
        field->value.ull = 0xDEADBEEF00000001;
        field->status = as_number(ask("Field%u %u %u", field->id, gpu->index, field->scope), &field->value.ui);
    }
    return status;
}

int nvmlDeviceGetP2PStatus(Device a, Device b, unsigned capability, unsigned *status) {
    return as_number(ask("P2PStatus %u %u %u", a->index, b->index, capability), status);
}

int nvmlDeviceGetTopologyCommonAncestor(Device a, Device b, unsigned *level) {
    return as_number(ask("TopologyCommonAncestor %u %u", a->index, b->index), level);
}

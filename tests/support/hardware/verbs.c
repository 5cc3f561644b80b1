/* A stand-in for libibverbs.so.1. STAND_IN_VERBS lists each device's name and MTU: 0 for one that cannot be opened. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_DEVICES = 64, PORT_ACTIVE = 4, MTU_4096 = 5 };

typedef struct { char name[64]; int mtu; } Device;
typedef struct { int state, max_mtu, active_mtu, gid_table_length; } PortAttributes;

static Device devices[MAX_DEVICES];

Device **ibv_get_device_list(int *count) {
    Device **list = calloc(MAX_DEVICES + 1, sizeof *list);
    const char *text = getenv("STAND_IN_VERBS");
    int length;
    for (*count = 0; text && *count < MAX_DEVICES; ++*count, text += length) {
        if (sscanf(text, "%63s %d%n", devices[*count].name, &devices[*count].mtu, &length) != 2) break;
        list[*count] = &devices[*count];
    }
    return list;
}

void ibv_free_device_list(Device **list) { free(list); }
const char *ibv_get_device_name(Device *device) { return device->name; }
Device *ibv_open_device(Device *device) { return device->mtu ? device : NULL; }
int ibv_close_device(Device *context) { return !context; }

int ibv_query_port(Device *context, uint8_t port, PortAttributes *attributes) {
    *attributes = (PortAttributes){PORT_ACTIVE, MTU_4096, __builtin_ctz(context->mtu) - 7, 0};
    return !port;
}

/* A qemu plugin that counts the guest's instructions, and prints the count at each getppid().
 * Distributions do not ship qemu-plugin.h, so the few functions needed are declared here.
 * Build with -DAPI_VERSION=n and -DGETPPID=<the guest's number for that system call>. */
#include <inttypes.h>
#include <stddef.h>
#include <stdio.h>

typedef void on_block_fn(uint64_t plugin, void *block);
typedef void on_execute_fn(unsigned cpu, void *data);
typedef void on_return_fn(uint64_t plugin, unsigned cpu, int64_t call, int64_t result);

void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t plugin, on_block_fn *callback);
void qemu_plugin_register_vcpu_tb_exec_cb(void *block, on_execute_fn *callback, int flags, void *data);
void qemu_plugin_register_vcpu_syscall_ret_cb(uint64_t plugin, on_return_fn *callback);
size_t qemu_plugin_tb_n_insns(const void *block);

int qemu_plugin_version = API_VERSION;

static uint64_t count; /* not atomic: only runs on one thread are counted */

static void on_execute(unsigned cpu, void *length) { count += (uintptr_t)length; }

static void on_block(uint64_t plugin, void *block) {
    qemu_plugin_register_vcpu_tb_exec_cb(block, on_execute, 0, (void *)qemu_plugin_tb_n_insns(block));
}

static void on_return(uint64_t plugin, unsigned cpu, int64_t call, int64_t result) {
    if (call == GETPPID) fprintf(stderr, "INFO: instructions so far: %" PRIu64 "\n", count);
}

int qemu_plugin_install(uint64_t plugin, const void *info, int argc, char **argv) {
    qemu_plugin_register_vcpu_tb_trans_cb(plugin, on_block);
    qemu_plugin_register_vcpu_syscall_ret_cb(plugin, on_return);
    return 0;
}

/* A peer on plain UCP, and the other half of src/plain.rs. A step's number is its tag, and the
 * seed of its bytes. It prints its version and address, and reads the other side's address. */

#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <ucp/api/ucp.h>

enum { LONG = 1 << 20, MAX_PACKED = 4096 };

static const ucp_request_param_t PLAIN = {0};
static ucp_worker_h worker;
static unsigned char buffer[LONG], memory[2 * LONG];

static void require(int condition, const char *what)
{
    if (!condition) {
        fprintf(stderr, "ucp.c: %s\n", what);
        exit(1);
    }
}

static void check(ucs_status_t status)
{
    require(status == UCS_OK, ucs_status_string(status));
}

static void finish(ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request)) {
        check(UCS_PTR_STATUS(request));
        return;
    }
    while (ucp_request_check_status(request) == UCS_INPROGRESS) {
        if (ucp_worker_progress(worker) == 0) {
            sched_yield();
        }
    }
    check(ucp_request_check_status(request));
    ucp_request_free(request);
}

static unsigned char *fill(unsigned char *bytes, size_t seed, size_t len)
{
    for (size_t at = 0; at < len; at++) {
        bytes[at] = (seed + at) % 251;
    }
    return bytes;
}

static void verify(const unsigned char *bytes, size_t seed, size_t len, const char *what)
{
    for (size_t at = 0; at < len; at++) {
        require(bytes[at] == (seed + at) % 251, what);
    }
}

static void receive(ucp_tag_t tag)
{
    finish(ucp_tag_recv_nbx(worker, buffer, LONG, tag, UINT64_MAX, &PLAIN));
}

static void on_failure(void *unused, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)unused, (void)endpoint;
    check(status);
}

static ucp_ep_h meet(void)
{
    ucp_worker_attr_t ours = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    check(ucp_worker_query(worker, &ours));
    printf("version %s\naddress ", ucp_get_version_string());
    for (size_t at = 0; at < ours.address_length; at++) {
        printf("%02x", ((unsigned char *)ours.address)[at]);
    }
    printf("\n");
    fflush(stdout);
    ucp_worker_release_address(worker, ours.address);

    static char line[2 * MAX_PACKED];
    static unsigned char theirs[MAX_PACKED];
    require(fgets(line, sizeof line, stdin) != NULL, "no address came");
    for (size_t at = 0; at < strlen(line) / 2; at++) {
        require(sscanf(line + 2 * at, "%2hhx", theirs + at) == 1, "the address is not hex");
    }
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = (ucp_address_t *)theirs,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler.cb = on_failure,
    };
    ucp_ep_h endpoint;
    check(ucp_ep_create(worker, &params, &endpoint));
    return endpoint;
}

static void exchange_messages(ucp_ep_h endpoint, size_t len)
{
    const ucp_request_param_t wait_all = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
        .flags = UCP_STREAM_RECV_FLAG_WAITALL,
    };
    size_t received;

    receive(1);
    verify(buffer, 1, len, "a tagged message is wrong");
    finish(ucp_tag_send_nbx(endpoint, fill(buffer, 2, len), len, 2, &PLAIN));
    finish(ucp_stream_recv_nbx(endpoint, buffer, len, &received, &wait_all));
    verify(buffer, 3, len, "the stream is wrong");
    finish(ucp_stream_send_nbx(endpoint, fill(buffer, 4, len), len, &PLAIN));
}

/* Each side gets the first half of the other's memory, and puts the second. A key travels after
 * the address of its memory. */
static void exchange_memory(ucp_context_h context, ucp_ep_h endpoint)
{
    uint64_t ours = (uintptr_t)memory, theirs;
    ucp_rkey_h key;
    receive(5);
    memcpy(&theirs, buffer, sizeof theirs);
    check(ucp_ep_rkey_unpack(endpoint, buffer + sizeof theirs, &key));

    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = fill(memory, 6, LONG),
        .length = sizeof memory,
    };
    ucp_mem_h mapping;
    void *packed;
    size_t len;
    check(ucp_mem_map(context, &params, &mapping));
    check(ucp_rkey_pack(context, mapping, &packed, &len));
    require(len <= MAX_PACKED, "the key is too long");
    memcpy(buffer, &ours, sizeof ours);
    memcpy(buffer + sizeof ours, packed, len);
    ucp_rkey_buffer_release(packed);
    finish(ucp_tag_send_nbx(endpoint, buffer, sizeof ours + len, 6, &PLAIN));

    finish(ucp_get_nbx(endpoint, buffer, LONG, theirs, key, &PLAIN));
    verify(buffer, 5, LONG, "our get is wrong");
    finish(ucp_put_nbx(endpoint, fill(buffer, 8, LONG), LONG, theirs + LONG, key, &PLAIN));
    finish(ucp_ep_flush_nbx(endpoint, &PLAIN));
    receive(7);
    verify(memory + LONG, 7, LONG, "the peer's put is wrong");
    finish(ucp_tag_send_nbx(endpoint, NULL, 0, 8, &PLAIN));
    ucp_rkey_destroy(key);
    check(ucp_mem_unmap(context, mapping));
}

int main(void)
{
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES,
        .features = UCP_FEATURE_TAG | UCP_FEATURE_STREAM | UCP_FEATURE_RMA,
    };
    ucp_worker_params_t defaults = {0};
    ucp_context_h context;
    check(ucp_init(&params, NULL, &context));
    check(ucp_worker_create(context, &defaults, &worker));

    ucp_ep_h endpoint = meet();
    exchange_messages(endpoint, 8);
    exchange_messages(endpoint, LONG);
    exchange_memory(context, endpoint);
    finish(ucp_ep_close_nbx(endpoint, &PLAIN));
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    puts("all correct");
    return 0;
}

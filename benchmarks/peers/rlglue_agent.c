/* An RL-Glue agent for mountain car: Sarsa(lambda) over an order 3 Fourier basis.
 * Like RL-Glue's own C codec, it reads a frame's header and its payload separately.
 * Usage: rlglue_agent PORT */
#include <arpa/inet.h>
#include <endian.h>
#include <math.h>
#include <netinet/tcp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum { INIT = 4, START = 5, STEP = 6, END = 7, TERMINATE = 35 };
enum { TERMS_PER_AXIS = 4, FEATURES = TERMS_PER_AXIS * TERMS_PER_AXIS, ACTIONS = 3, COUNTS_BYTES = 12 };

static double weights[ACTIONS][FEATURES], trace[ACTIONS][FEATURES], last_value;

static double read_double(const char *bytes) {
    uint64_t bits;
    double number;
    memcpy(&bits, bytes, 8);
    bits = be64toh(bits);
    memcpy(&number, &bits, 8);
    return number;
}

static void update_weights(double target) {
    for (int a = 0; a < ACTIONS; a++)
        for (int i = 0; i < FEATURES; i++) {
            weights[a][i] += 0.001 * (target - last_value) * trace[a][i];
            trace[a][i] *= 0.9;
        }
}

static double compute_value(int action, const double *features) {
    double sum = 0;
    for (int i = 0; i < FEATURES; i++) sum += weights[action][i] * features[i];
    return sum;
}

static int select_action(const char *observation, double reward) {
    double x = (read_double(observation) + 1.2) / 1.8;
    double y = (read_double(observation + 8) + 0.07) / 0.14;
    double features[FEATURES];
    int best_action = 0;
    for (int i = 0; i < FEATURES; i++) features[i] = cos(M_PI * (i / TERMS_PER_AXIS * x + i % TERMS_PER_AXIS * y));
    for (int a = 1; a < ACTIONS; a++)
        if (compute_value(a, features) > compute_value(best_action, features)) best_action = a;
    update_weights(reward + compute_value(best_action, features));
    last_value = compute_value(best_action, features);
    for (int i = 0; i < FEATURES; i++) trace[best_action][i] += features[i];
    return best_action;
}

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    struct sockaddr_in glue_address = {AF_INET, htons(atoi(argv[1])), {htonl(INADDR_LOOPBACK)}, {0}};
    int socket_fd = socket(AF_INET, SOCK_STREAM, 0);
    int is_enabled = 1;
    uint32_t header[2] = {htonl(2), 0};
    char payload[4096];
    setsockopt(socket_fd, IPPROTO_TCP, TCP_NODELAY, &is_enabled, sizeof is_enabled);
    if (connect(socket_fd, (struct sockaddr *)&glue_address, sizeof glue_address) || send(socket_fd, header, 8, 0) != 8)
        return 1;

    while (recv(socket_fd, header, 8, MSG_WAITALL) == 8) {
        uint32_t code = ntohl(header[0]);
        uint32_t length = ntohl(header[1]);
        uint32_t response[6] = {header[0], 0, htonl(1), 0, 0, 0};
        if (code == TERMINATE) return 0;
        if (length > sizeof payload) return 1;
        if (length && recv(socket_fd, payload, length, MSG_WAITALL) != length) return 1;
        if (code == INIT) memset(weights, 0, sizeof weights);
        if (code == END) update_weights(read_double(payload));
        if (code == START) {
            memset(trace, 0, sizeof trace);
            response[5] = htonl(select_action(payload + COUNTS_BYTES, 0));
        }
        if (code == STEP) response[5] = htonl(select_action(payload + 8 + COUNTS_BYTES, read_double(payload)));
        if (code == START || code == STEP) response[1] = htonl(16);
        if (send(socket_fd, response, 8 + ntohl(response[1]), 0) < 0) return 1;
    }
    return 1;
}

/* A BearSSL client as small firmware builds it: RSA only, one cipher suite, and buffers for one short record. It
 * verifies the server by its IP address, sends its standard input, and prints what it receives up to the word END.
 *
 * Usage: bearssl PORT CA_FILE_IN_DER FRAGMENT_BYTES */

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <bearssl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* What BearSSL needs in a buffer besides the plain text. */
#define INPUT_OVERHEAD (BR_SSL_BUFSIZE_INPUT - 16384)
#define OUTPUT_OVERHEAD (BR_SSL_BUFSIZE_OUTPUT - 16384)

static unsigned char data[1 << 20];
static unsigned char ca_name[1024];
static size_t ca_name_length;
static br_ssl_client_context client;

static void append_to_ca_name(void *unused, const void *part, size_t length) {
    (void)unused;
    memcpy(ca_name + ca_name_length, part, length);
    ca_name_length += length;
}

static int receive_bytes(void *socket, unsigned char *buffer, size_t length) {
    ssize_t count = read(*(int *)socket, buffer, length);
    return count > 0 ? count : -1;
}

static int send_bytes(void *socket, const unsigned char *buffer, size_t length) {
    return write(*(int *)socket, buffer, length);
}

static int check(int result) {
    if (result >= 0) return result;
    fprintf(stderr, "BearSSL error %d\n", br_ssl_engine_last_error(&client.eng));
    exit(1);
}

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    br_x509_decoder_context decoder;
    br_x509_decoder_init(&decoder, append_to_ca_name, NULL);
    br_x509_decoder_push(&decoder, data, fread(data, 1, sizeof data, fopen(argv[2], "rb")));
    br_x509_trust_anchor ca = {{ca_name, ca_name_length}, BR_X509_TA_CA, *br_x509_decoder_get_pkey(&decoder)};

    br_x509_minimal_context verifier;
    const uint16_t suite = BR_TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256;
    br_ssl_client_init_full(&client, &verifier, &ca, 1);
    br_ssl_engine_set_suites(&client.eng, &suite, 1);
    br_ssl_engine_set_ecdsa(&client.eng, NULL);
    br_x509_minimal_set_ecdsa(&verifier, NULL, NULL);
    size_t input_bytes = atoi(argv[3]) + INPUT_OVERHEAD;
    size_t output_bytes = atoi(argv[3]) + OUTPUT_OVERHEAD;
    br_ssl_engine_set_buffers_bidi(&client.eng, malloc(input_bytes), input_bytes, malloc(output_bytes), output_bytes);
    br_ssl_client_reset(&client, "127.0.0.1", 0);

    struct sockaddr_in server = {AF_INET, htons(atoi(argv[1])), {htonl(INADDR_LOOPBACK)}, {0}};
    int link = check(socket(AF_INET, SOCK_STREAM, 0));
    check(connect(link, (struct sockaddr *)&server, sizeof server));
    br_sslio_context tls;
    br_sslio_init(&tls, &client.eng, receive_bytes, &link, send_bytes, &link);

    check(br_sslio_write_all(&tls, data, fread(data, 1, sizeof data, stdin)));
    check(br_sslio_flush(&tls));
    size_t length = 0;
    while (!memmem(data, length, "END", 3)) length += check(br_sslio_read(&tls, data + length, sizeof data - length));
    fwrite(data, 1, length, stdout);
    return 0;
}

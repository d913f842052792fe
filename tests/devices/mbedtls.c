/* An Mbed TLS client that verifies the server by its IP address. It sends its standard input, and prints what it
 * receives up to the word END.
 *
 * Usage: mbedtls PORT CA_FILE FRAGMENT_CODE [CERT_FILE KEY_FILE]
 * FRAGMENT_CODE is that of max_fragment_length: 0 for none, 1 for 512 bytes, 2 for 1024, and so on. */

#define _GNU_SOURCE
#include <mbedtls/ctr_drbg.h>
#include <mbedtls/entropy.h>
#include <mbedtls/error.h>
#include <mbedtls/net_sockets.h>
#include <mbedtls/ssl.h>
#include <mbedtls/version.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static unsigned char data[1 << 20];

static int check(int result) {
    if (result >= 0) return result;
    char text[200];
    mbedtls_strerror(result, text, sizeof text);
    fprintf(stderr, "%s\n", text);
    exit(1);
}

int main(int argc, char **argv) {
    mbedtls_entropy_context entropy;
    mbedtls_ctr_drbg_context random;
    mbedtls_entropy_init(&entropy);
    mbedtls_ctr_drbg_init(&random);
    check(mbedtls_ctr_drbg_seed(&random, mbedtls_entropy_func, &entropy, NULL, 0));

    mbedtls_x509_crt ca;
    mbedtls_x509_crt_init(&ca);
    check(mbedtls_x509_crt_parse_file(&ca, argv[2]));

    mbedtls_ssl_config config;
    mbedtls_ssl_config_init(&config);
    check(mbedtls_ssl_config_defaults(&config, MBEDTLS_SSL_IS_CLIENT, MBEDTLS_SSL_TRANSPORT_STREAM,
                                      MBEDTLS_SSL_PRESET_DEFAULT));
    mbedtls_ssl_conf_rng(&config, mbedtls_ctr_drbg_random, &random);
    mbedtls_ssl_conf_authmode(&config, MBEDTLS_SSL_VERIFY_REQUIRED);
    mbedtls_ssl_conf_ca_chain(&config, &ca, NULL);
    check(mbedtls_ssl_conf_max_frag_len(&config, atoi(argv[3])));

    mbedtls_x509_crt certificate;
    mbedtls_pk_context key;
    mbedtls_x509_crt_init(&certificate);
    mbedtls_pk_init(&key);
    if (argc > 5) {
        check(mbedtls_x509_crt_parse_file(&certificate, argv[4]));
#if MBEDTLS_VERSION_MAJOR < 3
        check(mbedtls_pk_parse_keyfile(&key, argv[5], NULL));
#else
        check(mbedtls_pk_parse_keyfile(&key, argv[5], NULL, mbedtls_ctr_drbg_random, &random));
#endif
        check(mbedtls_ssl_conf_own_cert(&config, &certificate, &key));
    }
#if MBEDTLS_VERSION_MAJOR >= 3
    mbedtls_ssl_conf_max_tls_version(&config, MBEDTLS_SSL_VERSION_TLS1_2);
#endif

    mbedtls_net_context socket;
    mbedtls_ssl_context tls;
    mbedtls_net_init(&socket);
    mbedtls_ssl_init(&tls);
    check(mbedtls_net_connect(&socket, "127.0.0.1", argv[1], MBEDTLS_NET_PROTO_TCP));
    check(mbedtls_ssl_setup(&tls, &config));
    check(mbedtls_ssl_set_hostname(&tls, "127.0.0.1"));
    mbedtls_ssl_set_bio(&tls, &socket, mbedtls_net_send, mbedtls_net_recv, NULL);
    check(mbedtls_ssl_handshake(&tls));

    size_t length = fread(data, 1, sizeof data, stdin);
    for (size_t sent = 0; sent < length;) sent += check(mbedtls_ssl_write(&tls, data + sent, length - sent));
    for (length = 0; !memmem(data, length, "END", 3);) {
        int count = check(mbedtls_ssl_read(&tls, data + length, sizeof data - length));
        if (count == 0) return 1;
        length += count;
    }
    fwrite(data, 1, length, stdout);
    return 0;
}

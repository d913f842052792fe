//! Which addresses are public, by IANA's registries of special-purpose addresses.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;

use ipnet::IpNet;

const NOT_PUBLIC: [&str; 19] = [
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    // Azure's virtual machines reach their host here.
    "168.63.129.16/32",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.0.2.0/24",
    "192.88.99.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "198.51.100.0/24",
    "203.0.113.0/24",
    "224.0.0.0/3",
    "2001::/23",
    "2001:db8::/32",
    "2002::/16",
    "3fff::/20",
];

/// The first 96 bits of the addresses through which NAT64 reaches IPv4.
const NAT64_PREFIX: u128 = 0x0064_ff9b << 64;

pub fn is_public(address: IpAddr) -> bool {
    static RANGES: LazyLock<[IpNet; NOT_PUBLIC.len()]> =
        LazyLock::new(|| NOT_PUBLIC.map(|text| text.parse().expect("these are ranges")));
    let address = match address.to_canonical() {
        IpAddr::V6(address) if address.to_bits() >> 32 == NAT64_PREFIX => {
            Ipv4Addr::from_bits(address.to_bits() as u32).into()
        }
        // Only 2000::/3 is global unicast.
        IpAddr::V6(address) if address.segments()[0] >> 13 != 1 => return false,
        address => address,
    };
    !RANGES.iter().any(|range| range.contains(&address))
}

#[test]
fn only_global_unicast_addresses_are_public() {
    let not_public = "0.0.0.0 127.8.8.8 10.1.2.3 172.31.0.1 192.168.1.1 169.254.169.254 100.100.100.200 224.0.0.1 \
        255.255.255.255 :: ::1 ::127.0.0.1 ::ffff:127.0.0.1 ::ffff:169.254.169.254 fe80::1 fd00:ec2::254 ff02::1 \
        64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1:: 2001::1";
    for text in not_public.split_whitespace() {
        assert!(!is_public(text.parse().unwrap()), "{text}");
    }
    for text in ["1.1.1.1", "172.32.0.1", "::ffff:1.1.1.1", "64:ff9b::1.1.1.1", "2606:4700::1"] {
        assert!(is_public(text.parse().unwrap()), "{text}");
    }
}

//! Any bytes from another instance are refused, or give a message that travels on unharmed.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| coalescer_front::cluster::fuzz_peer(bytes));

//! `#[test]` with a deadline. `#[macro_use] extern crate coalescer_deadline;` puts it in the place
//! of Rust's own, so that no test can be without one.

use proc_macro::TokenStream;
use quote::quote;
use syn::{ItemFn, Meta, Token, parse_macro_input, punctuated::Punctuated};

const SECONDS: u64 = 180;
/// For an ignored test, which starts servers.
const IGNORED_SECONDS: u64 = 600;

/// Runs the test on a thread of its own, and fails if that has not ended in time.
/// `COALESCER_TEST_DEADLINE` gives other seconds.
///
/// An `async` test runs on Tokio, with the arguments of `#[tokio::test]`.
#[proc_macro_attribute]
pub fn test(arguments: TokenStream, item: TokenStream) -> TokenStream {
    let mut arguments =
        parse_macro_input!(arguments with Punctuated::<Meta, Token![,]>::parse_terminated);
    let ItemFn { attrs, sig, block, .. } = parse_macro_input!(item);
    if !arguments.iter().any(|it| it.path().is_ident("flavor")) {
        arguments.push(syn::parse_quote!(flavor = "current_thread"));
    }
    let runtime = sig.asyncness.map(|_| quote!(#[::tokio::main(#arguments)]));
    let is_ignored = attrs.iter().any(|it| it.path().is_ident("ignore"));
    let seconds = if is_ignored { IGNORED_SECONDS } else { SECONDS };
    let (name, output) = (&sig.ident, &sig.output);
    let test = quote! {
        #[::core::prelude::v1::test]
        #(#attrs)*
        fn #name() #output {
            #runtime
            #sig #block

            let seconds = ::std::env::var("COALESCER_TEST_DEADLINE")
                .map_or(#seconds, |it| it.parse().expect("COALESCER_TEST_DEADLINE is seconds"));
            let (alive, end) = ::std::sync::mpsc::channel::<()>();
            let thread = ::std::thread::Builder::new().name(stringify!(#name).into());
            let run = move || {
                let _alive = alive;
                #name()
            };
            let thread = thread.spawn(run).expect("a thread starts");
            let ended = end.recv_timeout(::std::time::Duration::from_secs(seconds));
            let hangs = ended == Err(::std::sync::mpsc::RecvTimeoutError::Timeout);
            assert!(!hangs, "the test has not ended within {seconds} s");
            thread.join().unwrap_or_else(|panic| ::std::panic::resume_unwind(panic))
        }
    };
    test.into()
}

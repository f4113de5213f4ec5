//! The `coalescer` command.

use coalescer_cli::allocator::BySize;

#[global_allocator]
static ALLOCATOR: BySize = BySize;

fn main() -> std::process::ExitCode {
    coalescer_cli::main()
}

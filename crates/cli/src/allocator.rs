//! Small blocks come from mimalloc, for its speed, and large ones from the system.
//!
//! Where one thread frees another's block, mimalloc may keep it for a hundred more allocations.
//! With records of 1 MiB, that alone passed the bound on memory. And it must be version 3, in which
//! any thread can use again what one that is now idle has allocated.
#![allow(unsafe_code, reason = "an allocator cannot be written without")]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    ffi::{c_int, c_long},
};

use mimalloc::MiMalloc;

/// From here on, mimalloc gives each block a page of its own.
const LARGE: usize = 64 << 10;

/// The number of mimalloc's `purge_delay`, which its Rust crates do not name.
const PURGE_DELAY: c_int = 15;

unsafe extern "C" {
    fn mi_option_set(option: c_int, value: c_long);
}

/// Has the system take back what is free. Left alone, mimalloc keeps it for a second. And glibc
/// raises two limits as it goes, and then keeps tens of MiB in each of its arenas, eight for a core.
/// MySQL's driver keeps 4 MiB in each of its spare buffers, and has no other setting for that.
pub fn return_free_memory() {
    // SAFETY: there is no second thread yet.
    unsafe { std::env::set_var("MYSQL_ASYNC_BUFFER_SIZE_CAP", "131072") };
    // SAFETY: it only sets a number of milliseconds.
    unsafe { mi_option_set(PURGE_DELAY, 10) };
    // SAFETY: it only sets three numbers, before there is a second thread.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 2 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_ARENA_MAX, 2);
    }
}

/// glibc gives back only the end of an arena by itself, and one block that lives on there keeps
/// all below it. After many records of half a MiB, that was most of the room above `max_memory`.
pub async fn keep_trimming() {
    loop {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        // SAFETY: it takes the arenas' locks, and touches only what is free.
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        unsafe {
            libc::malloc_trim(4 << 20)
        };
    }
}

pub struct BySize;

// SAFETY: every call goes unchanged to the allocator that the block's size picks, and callers give
// a block's size again when they free or resize it. A block that changes sides is copied.
unsafe impl GlobalAlloc for BySize {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        match layout.size() < LARGE {
            true => unsafe { MiMalloc.alloc(layout) },
            false => unsafe { System.alloc(layout) },
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        match layout.size() < LARGE {
            true => unsafe { MiMalloc.dealloc(block, layout) },
            false => unsafe { System.dealloc(block, layout) },
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        match (layout.size() < LARGE, size < LARGE) {
            (true, true) => unsafe { MiMalloc.realloc(block, layout, size) },
            (false, false) => unsafe { System.realloc(block, layout, size) },
            _ => unsafe {
                let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
                if !moved.is_null() {
                    moved.copy_from_nonoverlapping(block, layout.size().min(size));
                    self.dealloc(block, layout);
                }
                moved
            },
        }
    }
}

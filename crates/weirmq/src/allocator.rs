//! The program's allocator: mimalloc for small blocks, and the system's for large ones.
//!
//! mimalloc is a fifth faster on messages that have to be kept. But it grows a table by copying it and
//! holds on to the old one, which costs a third more memory for each idle connection. Set to free that
//! at once, it is a third slower on large messages. No safe interface can join two allocators.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};

use mimalloc::MiMalloc;

const LARGE_BYTES: usize = 8 << 10;

#[global_allocator]
static ALLOCATOR: BySize = BySize;

struct BySize;

#[inline(always)]
fn allocator_for(size: usize) -> &'static dyn GlobalAlloc {
    if size < LARGE_BYTES { &MiMalloc } else { &System }
}

// SAFETY: A block's size alone decides its allocator, and callers must name the size that it has now. So each
// call reaches the allocator that made the block, with the caller's guarantees unchanged.
unsafe impl GlobalAlloc for BySize {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        unsafe { allocator_for(layout.size()).alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        unsafe { allocator_for(layout.size()).alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        unsafe { allocator_for(layout.size()).dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        if (layout.size() < LARGE_BYTES) == (size < LARGE_BYTES) {
            return unsafe { allocator_for(size).realloc(block, layout, size) };
        }
        // SAFETY: The caller guarantees that `size` is valid with this alignment. The two blocks are
        // distinct, and each has at least the bytes that are copied.
        unsafe {
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(size));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_block_keeps_its_content_and_alignment_as_it_changes_allocator() {
        #[derive(Debug, PartialEq)]
        #[repr(align(64))]
        struct Line(usize);

        let mut random = fastrand::Rng::with_seed(1);
        let mut lines = Vec::new();
        for _ in 0..2000 {
            let count = random.usize(1..super::LARGE_BYTES / 32);
            lines.truncate(count);
            lines.extend((lines.len()..count).map(Line));
            lines.shrink_to_fit();
            assert!(lines.as_ptr().is_aligned());
            assert_eq!(lines, Vec::from_iter((0..count).map(Line)));
        }
    }
}

//! A slab that grows a page at a time. One that grew by copying would hold its records twice for
//! a moment, just when memory is at its cap.

const PAGE: usize = 256;

pub struct Pages<T> {
    pages: Vec<Vec<Option<T>>>,
    vacant: Vec<u32>,
    end: u32,
}

impl<T> Default for Pages<T> {
    fn default() -> Self {
        Self { pages: Vec::new(), vacant: Vec::new(), end: 0 }
    }
}

impl<T> Pages<T> {
    /// No slot in use is this high.
    pub fn end(&self) -> u32 {
        self.end
    }

    pub fn is_empty(&self) -> bool {
        self.vacant.len() == self.end as usize
    }

    pub fn insert(&mut self, value: T) -> u32 {
        if let Some(slot) = self.vacant.pop() {
            self.pages[slot as usize / PAGE][slot as usize % PAGE] = Some(value);
            return slot;
        }
        let page = self.end as usize / PAGE;
        if page == self.pages.len() {
            // Each partition of each shard has a first page, so that one starts small.
            self.pages.push(Vec::with_capacity(if page == 0 { 1 } else { PAGE }));
        }
        self.pages[page].push(Some(value));
        self.end += 1;
        self.end - 1
    }

    pub fn remove(&mut self, slot: u32) -> Option<T> {
        let value = self.place(slot)?.take()?;
        self.vacant.push(slot);
        Some(value)
    }

    #[inline]
    pub fn get(&self, slot: u32) -> Option<&T> {
        self.pages.get(slot as usize / PAGE)?.get(slot as usize % PAGE)?.as_ref()
    }

    #[inline]
    pub fn get_mut(&mut self, slot: u32) -> Option<&mut T> {
        self.place(slot)?.as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.pages.iter().flatten().flatten()
    }

    #[inline]
    fn place(&mut self, slot: u32) -> Option<&mut Option<T>> {
        self.pages.get_mut(slot as usize / PAGE)?.get_mut(slot as usize % PAGE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_of_a_full_page_never_move_and_vacant_slots_are_used_again() {
        let mut pages = Pages::default();
        let first = pages.insert(0);
        (1..PAGE as u32).for_each(|n| assert_eq!(pages.insert(n), n));
        let address = std::ptr::from_ref(pages.get(first).unwrap());
        (PAGE as u32..5000).for_each(|n| assert_eq!(pages.insert(n), n));
        assert!(std::ptr::eq(address, pages.get(first).unwrap()));
        assert_eq!([1024, 1024, 5000].map(|slot| pages.remove(slot)), [Some(1024), None, None]);
        assert_eq!((pages.get(1024), pages.iter().count()), (None, 4999));
        assert_eq!((pages.insert(7), pages.get(1024), pages.end()), (1024, Some(&7), 5000));
        (1..5000).for_each(|slot| _ = pages.remove(slot));
        assert!(!pages.is_empty());
        pages.remove(first);
        assert!(pages.is_empty());
    }
}

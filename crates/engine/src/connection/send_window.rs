//! The window toward a client from before MQTT 5, which cannot state a Receive Maximum.
//!
//! It starts at what small devices and bridges can take. It doubles with each round of prompt
//! acknowledgements, and shrinks again once messages wait at the client.

/// Mosquitto's default, and so what clients and bridges are built to take.
pub const INITIAL_WINDOW: u16 = 20;
/// An acknowledgement is prompt within twice the client's fastest, and this much.
const SLACK_MS: u32 = 50;
/// One that takes longer than this never is.
const SLOWEST_PROMPT_MS: u32 = 400;

pub(crate) struct AdaptiveWindow {
    fastest_ms: u16,
    /// How much more it may grow. Only a window that has been full is too small.
    growth_left: u16,
}

impl Default for AdaptiveWindow {
    fn default() -> Self {
        Self { fastest_ms: u16::MAX, growth_left: 0 }
    }
}

impl AdaptiveWindow {
    /// The new size of a window, after an acknowledgement that took `took_ms` and left `occupied` places taken.
    #[inline]
    pub fn resize(&mut self, size: u16, occupied: u16, took_ms: u32) -> u16 {
        self.fastest_ms = self.fastest_ms.min(u16::try_from(took_ms).unwrap_or(u16::MAX));
        if occupied >= size - 1 {
            self.growth_left = size;
        }
        if took_ms > SLOWEST_PROMPT_MS.min(2 * u32::from(self.fastest_ms) + SLACK_MS) {
            return (size - 1).max(INITIAL_WINDOW);
        }
        let growth = self.growth_left.min(1);
        self.growth_left -= growth;
        size.saturating_add(growth)
    }
}

/// Declares a named future that wraps a `Wait`. It serves rivelet's own crates, and is no API.
#[doc(hidden)]
#[macro_export]
macro_rules! future {
    ($(#[$doc:meta])* $name:ident$(<$param:ident: $bound:path>)?($operation:ty) -> $output:ty) => {
        $(#[$doc])*
        #[must_use = "await this, or call `wait`"]
        pub struct $name$(<$param: $bound>)?($crate::drive::Wait<$operation>);

        impl$(<$param: $bound>)? $name$(<$param>)? {
            /// Blocks this thread until it is done.
            #[inline(always)]
            pub fn wait(self) -> $output {
                self.0.wait()
            }

            /// Blocks this thread for at most `timeout`. After `None` it is still under way.
            pub fn wait_timeout(&mut self, timeout: std::time::Duration) -> Option<$output> {
                self.0.wait_timeout(timeout)
            }
        }

        impl$(<$param: $bound>)? Future for $name$(<$param>)? {
            type Output = $output;

            #[inline]
            fn poll(mut self: std::pin::Pin<&mut Self>, cx: &mut std::task::Context<'_>) -> std::task::Poll<$output> {
                std::pin::Pin::new(&mut self.0).poll(cx)
            }
        }

        impl$(<$param: $bound>)? std::fmt::Debug for $name$(<$param>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}

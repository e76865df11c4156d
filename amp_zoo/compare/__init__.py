"""Is a precision safe for a task, and what does it buy? Reads run folders only, without torch."""

"""A CDP client for the browser's pipe: sessions, contexts, pages, frames, requests and downloads."""

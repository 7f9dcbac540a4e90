"""The Dash, Streamlit and Django apps of the corpus. Each runs as a process of its own."""

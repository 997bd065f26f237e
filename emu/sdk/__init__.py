"""The C ABI: headers, the libraries that ``emu sdk`` builds, and the Python that those call."""

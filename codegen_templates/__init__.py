"""The C++ that every kernel is built from. A package only so that it ships."""

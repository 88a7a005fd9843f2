"""Shampoo and SOAP, with their state shared out among ranks."""

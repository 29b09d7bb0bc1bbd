"""Plumbing that knows nothing of training: errors, the wire format, files, trees and probes."""

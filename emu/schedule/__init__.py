"""Seeded schedules, which hold tasks back to expose missing waits."""

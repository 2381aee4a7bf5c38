"""Why a CT model says what it says."""
